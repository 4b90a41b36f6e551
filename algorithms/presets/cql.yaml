# The configs of corl-team/CORL.
shared:
  built_in: &built_in
    steps: 12_000
    eval_every: 2_000
    hidden_dim: 64
    batch_size: 128
    actor_learning_rate: 0.001
    critic_learning_rate: 0.001
    alpha_learning_rate: 0.001
  antmaze: &antmaze
    cql_weight: 5
    lagrange: true
    max_backup: true
    gap_min: -200
    critic_depth: 5
    actor_learning_rate: 0.0001
    normalize_state: false
    eval_episodes: 100
    reward_scale: 10
    reward_shift: -5
    alpha_learning_rate: 0.0001
    eval_every: 100_000
  adroit: &adroit
    cql_weight: 1
    actor_learning_rate: 0.0001
    alpha_learning_rate: 0.0001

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
  hopper-medium-expert-v2: {}
  hopper-medium-replay-v2: {}
  hopper-medium-v2: {reward_by_return_range: true}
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
