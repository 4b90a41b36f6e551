# SAC-RND auto with one part removed or added, and the paper's SAC-RND with multi-step targets.
algorithm: sac_rnd_auto
dataset:
  - data/halfcheetah-medium-v2-regenerated.hdf5
  - data/hopper-medium-v2-regenerated.hdf5
  - data/walker2d-expert-v2-regenerated.hdf5
seed: [300, 301, 302]
steps: 30_000
hidden_dim: 64
batch_size: 128
eval_every: 30_000
log_every: 10_000
grids:
  - {critic_bonus_weight: [0, 0.5]}
  - {actor_bonus_weight: 0.1, detach_prior: [true, false]}
  - {n_step: 1}
  - {noise_tolerance: 1000}
  - {novelty_limit: 1000}
  - {warmup_fraction: 0}
  - {algorithm: sac_rnd, n_step: [1, 10]}
