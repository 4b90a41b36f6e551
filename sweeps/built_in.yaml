# Every algorithm on the built-in datasets, and SAC-RND without its bonus.
dataset: [pendulum, swimmer]
seed: [10, 11, 12, 13, 14]
grids:
  - algorithm: [bc, sac_rnd, sac_n, edac]
  - algorithm: sac_rnd
    beta: 0
