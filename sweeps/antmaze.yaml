# D4RL's AntMaze, with each algorithm's published hyperparameters.
algorithm: [bc, sac_rnd, sac_n, edac, td3_bc, rebrac, iql, cql, fql, msg]
seed: [0, 1, 2, 3]
eval_episodes: 100
eval_every: 100_000
dataset:
  - antmaze-umaze-v2
  - antmaze-umaze-diverse-v2
  - antmaze-medium-play-v2
  - antmaze-medium-diverse-v2
  - antmaze-large-play-v2
  - antmaze-large-diverse-v2
