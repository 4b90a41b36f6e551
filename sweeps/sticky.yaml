# Every method when a quarter of its actions are replaced by the one before.
mode: online
env: MountainCarContinuous-v0
sticky_actions: 0.25
seed: [10, 11, 12, 13, 14, 15, 16, 17, 18, 19]
grids:
  - algorithm: sac_noisy
    exploration: [entropy, epsilon_greedy, independent, factorised]
  - algorithm: sac_icm
    features: [inverse, random, vae]
  - algorithm: [sac_drnd, sac_hindsight, edac, sac_n, sac_rnd]
