# Minari's MuJoCo datasets. Nobody has tuned these algorithms on them, so SAC-RND also gets a grid of betas:
#   antiexplore table runs --sweep minari_mujoco --pick beta --held-out 2,3
seed: [0, 1, 2, 3]
steps: 1_000_000
grids:
  - algorithm: [bc, sac_n, edac, td3_bc, rebrac, iql, cql]
  - algorithm: sac_rnd
    beta: [auto, 0.3, 1, 3, 10, 25]
dataset:
  - mujoco/ant/expert-v0
  - mujoco/ant/medium-v0
  - mujoco/ant/simple-v0
  - mujoco/halfcheetah/expert-v0
  - mujoco/halfcheetah/medium-v0
  - mujoco/halfcheetah/simple-v0
  - mujoco/hopper/expert-v0
  - mujoco/hopper/medium-v0
  - mujoco/hopper/simple-v0
  - mujoco/humanoid/expert-v0
  - mujoco/humanoid/medium-v0
  - mujoco/humanoid/simple-v0
  - mujoco/humanoidstandup/expert-v0
  - mujoco/humanoidstandup/medium-v0
  - mujoco/humanoidstandup/simple-v0
  - mujoco/inverteddoublependulum/expert-v0
  - mujoco/inverteddoublependulum/medium-v0
  - mujoco/invertedpendulum/expert-v0
  - mujoco/invertedpendulum/medium-v0
  - mujoco/pusher/expert-v0
  - mujoco/pusher/medium-v0
  - mujoco/reacher/expert-v0
  - mujoco/reacher/medium-v0
  - mujoco/swimmer/expert-v0
  - mujoco/swimmer/medium-v0
  - mujoco/walker2d/expert-v0
  - mujoco/walker2d/medium-v0
  - mujoco/walker2d/simple-v0
