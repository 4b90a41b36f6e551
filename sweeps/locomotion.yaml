# D4RL's 18 locomotion datasets, with each algorithm's published hyperparameters.
seed: [0, 1, 2, 3]
dataset:
  - halfcheetah-random-v2
  - halfcheetah-medium-v2
  - halfcheetah-expert-v2
  - halfcheetah-medium-expert-v2
  - halfcheetah-medium-replay-v2
  - halfcheetah-full-replay-v2
  - hopper-random-v2
  - hopper-medium-v2
  - hopper-expert-v2
  - hopper-medium-expert-v2
  - hopper-medium-replay-v2
  - hopper-full-replay-v2
  - walker2d-random-v2
  - walker2d-medium-v2
  - walker2d-expert-v2
  - walker2d-medium-expert-v2
  - walker2d-medium-replay-v2
  - walker2d-full-replay-v2
grids:
  - algorithm: [bc, sac_rnd, sac_n, edac, td3_bc, rebrac, iql, cql, msg]
  - algorithm: rorl  # which has no preset for the full-replay sets
    dataset:
      - halfcheetah-random-v2
      - halfcheetah-medium-v2
      - halfcheetah-expert-v2
      - halfcheetah-medium-expert-v2
      - halfcheetah-medium-replay-v2
      - hopper-random-v2
      - hopper-medium-v2
      - hopper-expert-v2
      - hopper-medium-expert-v2
      - hopper-medium-replay-v2
      - walker2d-random-v2
      - walker2d-medium-v2
      - walker2d-expert-v2
      - walker2d-medium-expert-v2
      - walker2d-medium-replay-v2
