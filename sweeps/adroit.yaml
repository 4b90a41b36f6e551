# D4RL's Adroit, with each algorithm's published hyperparameters.
algorithm: [bc, sac_rnd, sac_n, edac, td3_bc, rebrac, iql, cql, fql]
seed: [0, 1, 2, 3]
dataset:
  - pen-human-v1
  - pen-cloned-v1
  - pen-expert-v1
  - door-human-v1
  - door-cloned-v1
  - door-expert-v1
  - hammer-human-v1
  - hammer-cloned-v1
  - hammer-expert-v1
  - relocate-human-v1
  - relocate-cloned-v1
  - relocate-expert-v1
