# What `make run` shows: BC, SAC with no bonus, and SAC-RND's defaults, on a dataset from two controllers.
dataset: reach-mixed
seed: [0, 1, 2]
steps: 3_000
hidden_dim: 64
batch_size: 128
eval_episodes: 50
grids:
  - algorithm: sac_rnd
  - {algorithm: sac_rnd, beta: 0}
  - algorithm: bc
