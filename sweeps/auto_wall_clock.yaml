# Three algorithms with their published presets, on the datasets of auto_medium.yaml. The lengths are estimates for
# at least five times one run's share of that sweep on one core. Check each run's `seconds`.
dataset:
  - data/halfcheetah-medium-v2-regenerated.hdf5
  - data/hopper-medium-v2-regenerated.hdf5
  - data/walker2d-medium-v2-regenerated.hdf5
seed: 300
grids:
  - {algorithm: sac_rnd, steps: 4_000, eval_every: 1_000}
  - {algorithm: rebrac, steps: 6_000, eval_every: 1_500}
  - {algorithm: td3_bc, steps: 48_000, eval_every: 8_000}
