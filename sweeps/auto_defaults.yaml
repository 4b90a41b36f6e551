# SAC-RND auto with its default size and length, on the datasets of auto_medium.yaml.
algorithm: sac_rnd_auto
dataset:
  - data/halfcheetah-medium-v2-regenerated.hdf5
  - data/hopper-medium-v2-regenerated.hdf5
  - data/walker2d-medium-v2-regenerated.hdf5
seed: [300, 301, 302, 303, 304]
eval_every: 120_000
log_every: 10_000
