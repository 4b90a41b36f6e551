# The configs of tinkoff-ai/ReBRAC. Its paper gives other rates for AntMaze, and other critic betas for
# hopper-medium and hopper-expert.
shared:
  built_in: &built_in
    steps: 12_000
    eval_every: 2_000
    hidden_dim: 64
    batch_size: 128
    actor_learning_rate: 0.001
    critic_learning_rate: 0.001
  locomotion: &locomotion
    actor_learning_rate: 0.001
    critic_learning_rate: 0.001
    batch_size: 1024
  antmaze: &antmaze
    critic_learning_rate: 0.00005
    gamma: 0.999
    eval_episodes: 100
    reward_scale: 100
    eval_every: 100_000

datasets:
  pendulum: *built_in
  swimmer: *built_in

  halfcheetah-expert-v2: {<<: *locomotion, actor_beta: 0.01, critic_beta: 0.01}
  halfcheetah-full-replay-v2: {<<: *locomotion, actor_beta: 0.001, critic_beta: 0.1}
  halfcheetah-medium-expert-v2: {<<: *locomotion, actor_beta: 0.01, critic_beta: 0.1}
  halfcheetah-medium-replay-v2: {<<: *locomotion, actor_beta: 0.01, critic_beta: 0.001}
  halfcheetah-medium-v2: {<<: *locomotion, actor_beta: 0.001, critic_beta: 0.01}
  halfcheetah-random-v2: {<<: *locomotion, actor_beta: 0.001, critic_beta: 0.1}
  hopper-expert-v2: {<<: *locomotion, actor_beta: 0.1, critic_beta: 0.1}
  hopper-full-replay-v2: {<<: *locomotion, actor_beta: 0.01, critic_beta: 0.01}
  hopper-medium-expert-v2: {<<: *locomotion, actor_beta: 0.1, critic_beta: 0.01}
  hopper-medium-replay-v2: {<<: *locomotion, actor_beta: 0.05, critic_beta: 0.5}
  hopper-medium-v2: {<<: *locomotion, actor_beta: 0.01, critic_beta: 0.01}
  hopper-random-v2: {<<: *locomotion, actor_beta: 0.001, critic_beta: 0.01}
  walker2d-expert-v2: {<<: *locomotion, actor_beta: 0.01, critic_beta: 0.5}
  walker2d-full-replay-v2: {<<: *locomotion, actor_beta: 0.01, critic_beta: 0.01}
  walker2d-medium-expert-v2: {<<: *locomotion, actor_beta: 0.01, critic_beta: 0.01}
  walker2d-medium-replay-v2: {<<: *locomotion, actor_beta: 0.05, critic_beta: 0.01}
  walker2d-medium-v2: {<<: *locomotion, actor_beta: 0.05, critic_beta: 0.1}
  walker2d-random-v2: {<<: *locomotion, actor_beta: 0.01, critic_beta: 0}

  antmaze-large-diverse-v2: {<<: *antmaze, actor_beta: 0.002, critic_beta: 0.002}
  antmaze-large-play-v2: {<<: *antmaze, actor_beta: 0.002, critic_beta: 0.001}
  antmaze-medium-diverse-v2: {<<: *antmaze, actor_beta: 0.001, critic_beta: 0}
  antmaze-medium-play-v2: {<<: *antmaze, actor_beta: 0.001, critic_beta: 0.0005}
  antmaze-umaze-diverse-v2: {<<: *antmaze, actor_beta: 0.003, critic_beta: 0.001}
  antmaze-umaze-v2: {<<: *antmaze, actor_beta: 0.003, critic_beta: 0.002}

  door-cloned-v1: {actor_beta: 0.01, critic_beta: 0.1}
  door-expert-v1: {actor_beta: 0.05, critic_beta: 0.01}
  door-human-v1: {actor_beta: 0.1, critic_beta: 0.1}
  hammer-cloned-v1: {actor_beta: 0.1, critic_beta: 0.5}
  hammer-expert-v1: {actor_beta: 0.01, critic_beta: 0.01}
  hammer-human-v1: {actor_beta: 0.01, critic_beta: 0.5}
  pen-cloned-v1: {actor_beta: 0.05, critic_beta: 0.5}
  pen-expert-v1: {actor_beta: 0.01, critic_beta: 0.01}
  pen-human-v1: {actor_beta: 0.1, critic_beta: 0.5}
  relocate-cloned-v1: {actor_beta: 0.1, critic_beta: 0.01}
  relocate-expert-v1: {actor_beta: 0.05, critic_beta: 0.01}
  relocate-human-v1: {actor_beta: 0.1, critic_beta: 0.01}
