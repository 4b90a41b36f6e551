# The official grid of SAC-RND's two betas on AntMaze.
algorithm: sac_rnd
seed: [0, 1, 2]
actor_beta: [0.5, 1, 1.5]
critic_beta: [0.001, 0.01, 0.05, 0.1]
dataset:
  - antmaze-umaze-v2
  - antmaze-umaze-diverse-v2
  - antmaze-medium-play-v2
  - antmaze-medium-diverse-v2
  - antmaze-large-play-v2
  - antmaze-large-diverse-v2
