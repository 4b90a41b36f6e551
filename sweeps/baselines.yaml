# Three baselines at a length that two cores allow. First:
#   antiexplore data collect --policy halfcheetah-medium-v2 --steps 1e6 --out data/halfcheetah-regenerated.hdf5
algorithm: [td3_bc, iql, rebrac]
dataset: data/halfcheetah-regenerated.hdf5
seed: [0, 1, 2, 3]
steps: 50_000
log_every: 10_000
eval_every: 10_000
