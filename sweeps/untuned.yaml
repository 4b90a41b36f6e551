# One configuration on eight small datasets, and two more novelty limits.
dataset: [balance, car, pendulum, reach, reach-mixed, swimmer, swing, tank]
steps: 10_000
hidden_dim: 64
batch_size: 128
eval_every: 10_000
eval_episodes: 20
units: standard
grids:
  - {algorithm: sac_rnd, beta: auto, rnd_learning_rate: 0.0003, seed: [0, 1, 2, 3, 4]}
  - {algorithm: sac_rnd, beta: auto, rnd_learning_rate: 0.0003, seed: [0, 1], novelty_limit: [1.5, 4]}
  - {algorithm: bc, actor_learning_rate: 0.001, seed: [0, 1]}
