# Five methods on 14 of D4RL's datasets, regenerated, at a size that two cores allow. First, for each dataset:
#   antiexplore data regenerate hopper-medium-v2 --steps 2e5
# The expert, replay and mixed hopper sets also need `--teacher teacher`, after this run. Give full-replay all 4e5 of its
# steps, and medium-replay no --steps.
#   antiexplore train sac_n --mode online --env hopper-medium-v2 --num_critics 2 --units raw --steps 4e5 --eval_every 1e4 \
#     --hidden_dim 128 --batch_size 128 --actor_learning_rate 1e-3 --critic_learning_rate 1e-3 --out teacher
dataset:
  - data/halfcheetah-random-v2-regenerated.hdf5
  - data/hopper-random-v2-regenerated.hdf5
  - data/walker2d-random-v2-regenerated.hdf5
  - data/halfcheetah-medium-v2-regenerated.hdf5
  - data/hopper-medium-v2-regenerated.hdf5
  - data/walker2d-medium-v2-regenerated.hdf5
  - data/hopper-medium-replay-v2-regenerated.hdf5
  - data/hopper-full-replay-v2-regenerated.hdf5
  - data/hopper-medium-expert-v2-regenerated.hdf5
  - data/hopper-expert-v2-regenerated.hdf5
  - data/maze2d-umaze-v1-regenerated.hdf5
  - data/maze2d-medium-v1-regenerated.hdf5
  - data/maze2d-large-v1-regenerated.hdf5
  - data/pen-expert-v1-regenerated.hdf5
seed: [3, 4, 5]
steps: 30_000
hidden_dim: 64
batch_size: 128
eval_every: 30_000
log_every: 10_000
eval_episodes: 20
actor_learning_rate: 0.001
grids:
  - {algorithm: bc, units: standard}
  - {algorithm: [td3_bc, rebrac], critic_learning_rate: 0.001}
  - {algorithm: iql, critic_learning_rate: 0.001, value_learning_rate: 0.001}
  - {algorithm: sac_rnd, beta: auto, units: standard}
