# SAC-RND auto at a small size, on the three medium datasets. First, for each of them:
#   antiexplore data regenerate hopper-medium-v2 --steps 2e5
algorithm: sac_rnd_auto
dataset:
  - data/halfcheetah-medium-v2-regenerated.hdf5
  - data/hopper-medium-v2-regenerated.hdf5
  - data/walker2d-medium-v2-regenerated.hdf5
seed: [300, 301, 302, 303, 304]
steps: 30_000
hidden_dim: 64
batch_size: 128
eval_every: 30_000
log_every: 10_000
