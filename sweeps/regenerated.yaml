# Medium data regenerated from D4RL's behavior policies. First, for each of the three tasks:
#   antiexplore data collect --policy hopper-medium-v2 --steps 1e6 --out data/hopper-regenerated.hdf5
seed: [0, 1, 2, 3]
steps: 500_000
log_every: 10_000
eval_every: 20_000
grids:
  - algorithm: sac_rnd
    dataset: &all [data/hopper-regenerated.hdf5, data/halfcheetah-regenerated.hdf5, data/walker2d-regenerated.hdf5]
  - algorithm: [sac_n, edac]
    dataset: data/halfcheetah-regenerated.hdf5
    steps: 300_000
  - algorithm: sac_rnd
    dataset: data/hopper-regenerated.hdf5
    prior: concat_first
    predictor: concat_first
  - algorithm: bc
    dataset: *all
    steps: 100_000
