# D4RL: the configs of yk7333/DRND at e1ea983. They hold no betas, so tune --beta for each dataset.
shared:
  built_in: &built_in
    steps: 12_000
    eval_every: 2_000
    hidden_dim: 64
    batch_size: 128
    actor_learning_rate: 0.001
    critic_learning_rate: 0.001
    alpha_learning_rate: 0.001
    drnd_learning_rate: 0.001
    drnd_pretrain_steps: 1_000
  locomotion: &locomotion
    batch_size: 1024
    actor_learning_rate: 0.001
    critic_learning_rate: 0.001
    alpha_learning_rate: 0.001
  antmaze: &antmaze
    gamma: 0.999
    reward_scale: 100
    eval_episodes: 100
    eval_every: 100_000
  small_antmaze: &small_antmaze
    <<: *antmaze
    actor_learning_rate: 0.0001
    critic_learning_rate: 0.0001
    alpha_learning_rate: 0.0001

datasets:
  pendulum: {<<: *built_in, beta: 2}
  swimmer: {<<: *built_in, beta: 15}

  halfcheetah-expert-v2: *locomotion
  halfcheetah-full-replay-v2: *locomotion
  halfcheetah-medium-expert-v2: *locomotion
  halfcheetah-medium-replay-v2: *locomotion
  halfcheetah-medium-v2: *locomotion
  halfcheetah-random-v2: {<<: *locomotion, steps: 300_000}
  hopper-expert-v2: *locomotion
  hopper-full-replay-v2: *locomotion
  hopper-medium-expert-v2: *locomotion
  hopper-medium-replay-v2: *locomotion
  hopper-medium-v2: *locomotion
  hopper-random-v2: *locomotion
  walker2d-expert-v2: {<<: *locomotion, steps: 4_000_000}
  walker2d-full-replay-v2: {<<: *locomotion, steps: 5_000_000}
  walker2d-medium-expert-v2: {<<: *locomotion, steps: 5_000_000}
  walker2d-medium-replay-v2: {<<: *locomotion, steps: 4_000_000}
  walker2d-medium-v2: *locomotion
  walker2d-random-v2: {<<: *locomotion, steps: 5_000_000}

  antmaze-large-diverse-v2: *antmaze
  antmaze-large-play-v2: *antmaze
  antmaze-medium-diverse-v2: *small_antmaze
  antmaze-medium-play-v2: *small_antmaze
  antmaze-umaze-diverse-v2: *small_antmaze
  antmaze-umaze-v2: *small_antmaze

tasks:
  antiexplore/PointMaze_Large-v0: {beta: 8, prior: concat_first, predictor: concat_first, drnd_learning_rate: 0.001}
  antiexplore/PointMaze_Medium_NoGoal-v0: {beta: 0.3}
