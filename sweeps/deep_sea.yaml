# Deep sea, a task that ε-greedy exploration cannot solve.
mode: online
env: antiexplore/DeepSea_20-v0
seed: [10, 11, 12, 13, 14, 15, 16, 17, 18, 19]
grids:
  - {algorithm: dqn_rnd, bonus: [rnd, counts]}
  - {algorithm: dqn, exploration: [epsilon_greedy, factorised]}
