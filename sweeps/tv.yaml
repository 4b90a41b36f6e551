# Every method in a maze with no reward and a TV, and two of them with a stronger bonus.
mode: online
env: antiexplore/PointMaze_Medium_NoGoal-v0
tv: [noisy, silent]
seed: [10, 11, 12, 13, 14, 15, 16, 17, 18, 19]
grids:
  - algorithm: sac_noisy
    exploration: [entropy, epsilon_greedy, independent, factorised]
  - algorithm: sac_icm
    features: [inverse, random, vae]
  - algorithm: [sac_drnd, sac_hindsight, edac, sac_n, sac_rnd]
  - {algorithm: sac_icm, features: random, tv: noisy, beta: 1}
  - {algorithm: sac_hindsight, tv: noisy, beta: 1}
