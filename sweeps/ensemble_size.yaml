# How many critics each ensemble needs.
dataset: [halfcheetah-medium-v2, hopper-medium-v2, walker2d-medium-v2]
seed: [0, 1, 2, 3]
grids:
  - algorithm: sac_n
    num_critics: [2, 5, 10, 20, 50, 100, 200, 500]
  - algorithm: edac
    num_critics: [2, 5, 10, 20, 50]
