# The configs of corl-team/CORL.
shared:
  built_in: &built_in
    steps: 12_000
    eval_every: 2_000
    hidden_dim: 64
    batch_size: 128
    actor_learning_rate: 0.001
    critic_learning_rate: 0.001
    value_learning_rate: 0.001
  antmaze: &antmaze
    beta: 10
    expectile: 0.9
    eval_episodes: 100
    reward_shift: -1
    eval_every: 100_000
  adroit: &adroit
    expectile: 0.8
    actor_dropout: 0.1

datasets:
  pendulum: *built_in
  swimmer: *built_in

  halfcheetah-expert-v2: {}
  halfcheetah-full-replay-v2: {}
  halfcheetah-medium-expert-v2: {}
  halfcheetah-medium-replay-v2: {}
  halfcheetah-medium-v2: {}
  halfcheetah-random-v2: {}
  hopper-expert-v2: {}
  hopper-full-replay-v2: {}
  hopper-medium-expert-v2: {beta: 6, expectile: 0.5}
  hopper-medium-replay-v2: {deterministic_actor: true, tau: 0.001, reward_by_return_range: true}
  hopper-medium-v2: {deterministic_actor: true, tau: 0.001, reward_by_return_range: true}
  hopper-random-v2: {}
  walker2d-expert-v2: {}
  walker2d-full-replay-v2: {}
  walker2d-medium-expert-v2: {}
  walker2d-medium-replay-v2: {}
  walker2d-medium-v2: {}
  walker2d-random-v2: {}

  antmaze-large-diverse-v2: *antmaze
  antmaze-large-play-v2: *antmaze
  antmaze-medium-diverse-v2: *antmaze
  antmaze-medium-play-v2: *antmaze
  antmaze-umaze-diverse-v2: *antmaze
  antmaze-umaze-v2: *antmaze

  door-cloned-v1: *adroit
  door-expert-v1: *adroit
  door-human-v1: *adroit
  hammer-cloned-v1: *adroit
  hammer-expert-v1: *adroit
  hammer-human-v1: *adroit
  pen-cloned-v1: *adroit
  pen-expert-v1: *adroit
  pen-human-v1: *adroit
  relocate-cloned-v1: *adroit
  relocate-expert-v1: *adroit
  relocate-human-v1: *adroit
