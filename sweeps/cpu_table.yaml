# SAC-RND auto and BC on regenerated datasets, at a size that two cores allow. First, with the behavior policies that
# docs/collecting.md describes:
#   for robot in halfcheetah hopper walker2d; do
#     antiexplore train sac_n --mode online --env $robot-medium-v2 --num_critics 2 --units raw --steps 2e5 --eval_every 1e4 \
#       --eval_episodes 5 --hidden_dim 64 --batch_size 128 --actor_learning_rate 1e-3 --critic_learning_rate 1e-3 \
#       --critic_layernorm true --n_step 3 --tau 0.02 --out teachers
#     antiexplore data regenerate $robot-{medium,full}-replay-v2 --steps 2e5 --teacher teachers
#     antiexplore data regenerate $robot-{random,medium,expert,medium-expert}-v2 --steps 2e5 --policy tqc_$robot.zip
#   done
#   antiexplore data regenerate antmaze-umaze-v2 antmaze-medium-play-v2 --steps 2e5 --policy goal_reaching_ant.zip
#   antiexplore data regenerate maze2d pen-expert-v1 --steps 2e5
dataset:
  - data/halfcheetah-random-v2-regenerated.hdf5
  - data/halfcheetah-medium-v2-regenerated.hdf5
  - data/halfcheetah-expert-v2-regenerated.hdf5
  - data/halfcheetah-medium-expert-v2-regenerated.hdf5
  - data/halfcheetah-medium-replay-v2-regenerated.hdf5
  - data/halfcheetah-full-replay-v2-regenerated.hdf5
  - data/hopper-random-v2-regenerated.hdf5
  - data/hopper-medium-v2-regenerated.hdf5
  - data/hopper-expert-v2-regenerated.hdf5
  - data/hopper-medium-expert-v2-regenerated.hdf5
  - data/hopper-medium-replay-v2-regenerated.hdf5
  - data/hopper-full-replay-v2-regenerated.hdf5
  - data/walker2d-random-v2-regenerated.hdf5
  - data/walker2d-medium-v2-regenerated.hdf5
  - data/walker2d-expert-v2-regenerated.hdf5
  - data/walker2d-medium-expert-v2-regenerated.hdf5
  - data/walker2d-medium-replay-v2-regenerated.hdf5
  - data/walker2d-full-replay-v2-regenerated.hdf5
  - data/maze2d-umaze-v1-regenerated.hdf5
  - data/maze2d-medium-v1-regenerated.hdf5
  - data/maze2d-large-v1-regenerated.hdf5
  - data/antmaze-umaze-v2-regenerated.hdf5
  - data/antmaze-medium-play-v2-regenerated.hdf5
  - data/pen-expert-v1-regenerated.hdf5
steps: 30_000
hidden_dim: 64
batch_size: 128
eval_every: 30_000
log_every: 10_000
grids:
  - {algorithm: sac_rnd_auto, seed: [300, 301, 302]}
  - {algorithm: bc, seed: [300, 301, 302], units: standard, actor_learning_rate: 0.001}
