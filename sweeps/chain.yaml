# NoisyNet against ε-greedy, on the chain of Bootstrapped DQN.
mode: online
env: antiexplore/Chain_20-v0
seed: [10, 11, 12, 13, 14, 15, 16, 17, 18, 19]
grids:
  - {algorithm: dqn, exploration: [epsilon_greedy, factorised, independent]}
  - algorithm: dqn_rnd
