# Online hyperparameters shared by all algorithms. An algorithm's preset file adds its own under `tasks`.
shared:
  small: &small
    hidden_dim: 64
    batch_size: 128
    critic_layernorm: false
    actor_learning_rate: 0.001
    critic_learning_rate: 0.001
    alpha_learning_rate: 0.001
    random_steps: 200
    log_every: 500
  tiny: &tiny {hidden_dim: 64, batch_size: 64, learning_rate: 0.001, random_steps: 200}

tasks:
  MountainCarContinuous-v0: {<<: *small, action_repeat: 2, steps: 4_000, eval_every: 500}
  antiexplore/PointMaze_Large-v0: {<<: *small, action_repeat: 8, steps: 16_000, eval_every: 2_000, log_every: 1_000}
  antiexplore/PointMaze_Medium_NoGoal-v0:
    {<<: *small, action_repeat: 10, steps: 5_000, eval_every: 5_000, eval_episodes: 1}

  # Discrete actions. A key may be a glob pattern. If several keys match, later ones take precedence.
  CartPole-v1:
    {<<: *tiny, units: standard, learning_rate: 0.0003, target_every: 50, steps: 50_000, eval_every: 10_000, random_steps: 1_000,
     steps_per_update: 2, epsilon_steps: 8_000}
  # Visiting every cell takes about N³ steps.
  antiexplore/DeepSea_*-v0: {<<: *tiny, steps: 120_000, eval_every: 1_000, eval_episodes: 1, epsilon_steps: 2_000, target_every: 20}
  antiexplore/DeepSea_3?-v0: {steps: 60_000}
  antiexplore/DeepSea_2?-v0: {steps: 25_000}
  antiexplore/DeepSea_1?-v0: &shallow {steps: 7_000}
  antiexplore/DeepSea_20-v0: *shallow
  antiexplore/Chain_*-v0: {<<: *tiny, steps: 4_000, eval_every: 1_000, eval_episodes: 1, epsilon_steps: 2_000, target_every: 20}
  antiexplore/PixelMaze*-v0:
    {<<: *tiny, batch_size: 32, steps: 8_000, eval_every: 8_000, eval_episodes: 2, steps_per_update: 4, epsilon_steps: 500,
     final_epsilon: 0.2, gamma: 0.95, target_every: 15}
  # Network sizes and training lengths of Young and Tian 2019 and Mnih et al. 2015, with common Adam learning rates.
  MinAtar/*: &minatar
    {steps: 5_000_000, hidden_dim: 128, batch_size: 32, learning_rate: 0.00025, target_every: 1_000, buffer_size: 100_000,
     epsilon_steps: 100_000, huber_delta: 1, eval_every: 100_000}
  MiniGrid-*: {<<: *minatar, steps: 1_000_000}
  ALE/*: &atari
    {steps: 10_000_000, hidden_dim: 512, batch_size: 32, learning_rate: 0.0001, target_every: 2_500, steps_per_update: 4,
     random_steps: 50_000, epsilon_steps: 1_000_000, clip_rewards: true, huber_delta: 1, eval_every: 250_000, checkpoint_every: 250_000}
  "*NoFrameskip-*": *atari
