# Locomotion: the configs of tinkoff-ai/lb-sac. pen-human and pen-cloned: the README of snu-mllab/EDAC.
# The rest: the configs of corl-team/CORL.
shared:
  built_in: &built_in
    steps: 12_000
    eval_every: 2_000
    hidden_dim: 64
    batch_size: 128
    actor_learning_rate: 0.001
    critic_learning_rate: 0.001
    alpha_learning_rate: 0.001
  official_pen: &official_pen
    steps: 200_000
    actor_learning_rate: 0.00003
    alpha_learning_rate: 0.00003
    normalize_reward: true

datasets:
  pendulum: *built_in
  swimmer: *built_in

  halfcheetah-expert-v2: {num_critics: 10, eta: 1}
  halfcheetah-full-replay-v2: {num_critics: 10, eta: 1}
  halfcheetah-medium-expert-v2: {num_critics: 10, eta: 5}
  halfcheetah-medium-replay-v2: {num_critics: 10, eta: 1}
  halfcheetah-medium-v2: {num_critics: 10, eta: 1}
  halfcheetah-random-v2: {num_critics: 10, eta: 0}

  hopper-expert-v2: {num_critics: 50, eta: 1}
  hopper-full-replay-v2: {num_critics: 50, eta: 1}
  hopper-medium-expert-v2: {num_critics: 50, eta: 1}
  hopper-medium-replay-v2: {num_critics: 50, eta: 1}
  hopper-medium-v2: {num_critics: 50, eta: 1}
  hopper-random-v2: {num_critics: 50, eta: 0}

  walker2d-expert-v2: {num_critics: 10, eta: 5}
  walker2d-full-replay-v2: {num_critics: 10, eta: 1}
  walker2d-medium-expert-v2: {num_critics: 10, eta: 5}
  walker2d-medium-replay-v2: {num_critics: 10, eta: 1}
  walker2d-medium-v2: {num_critics: 10, eta: 1}
  walker2d-random-v2: {num_critics: 10, eta: 1}

  antmaze-large-diverse-v2: {num_critics: 10, eta: 1, precision: float32}
  antmaze-large-play-v2: {num_critics: 10, eta: 1, precision: float32}
  antmaze-medium-diverse-v2: {num_critics: 10, eta: 1, precision: float32}
  antmaze-medium-play-v2: {num_critics: 10, eta: 1, precision: float32}
  antmaze-umaze-diverse-v2: {num_critics: 10, eta: 1, precision: float32}
  antmaze-umaze-v2: {num_critics: 10, eta: 1, precision: float32}

  maze2d-large-v1: {num_critics: 10, eta: 0.1}
  maze2d-medium-v1: {num_critics: 10, eta: 0.1}
  maze2d-umaze-v1: {num_critics: 10, eta: 0.1}

  pen-cloned-v1: {<<: *official_pen, num_critics: 20, eta: 10, max_q_backup: true}
  pen-expert-v1: {num_critics: 20, eta: 10}
  pen-human-v1: {<<: *official_pen, num_critics: 20, eta: 1000}

  door-cloned-v1: {num_critics: 50, eta: 200}
  door-expert-v1: {num_critics: 50, eta: 200}
  door-human-v1: {num_critics: 50, eta: 200}

  hammer-cloned-v1: {num_critics: 50, eta: 200}
  hammer-expert-v1: {num_critics: 50, eta: 200}
  hammer-human-v1: {num_critics: 50, eta: 200}

  relocate-cloned-v1: {num_critics: 50, eta: 200}
  relocate-expert-v1: {num_critics: 50, eta: 200}
  relocate-human-v1: {num_critics: 50, eta: 200}
