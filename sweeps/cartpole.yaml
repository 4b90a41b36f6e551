# DQN online, and three methods on a dataset of mostly one controller's actions.
seed: [10, 11, 12, 13, 14]
grids:
  - {algorithm: dqn, mode: online, env: CartPole-v1}
  - {algorithm: [bc, dqn, dqn_rnd], dataset: cartpole, hidden_dim: 64, batch_size: 64}
