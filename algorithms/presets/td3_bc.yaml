# The configs of corl-team/CORL, which are the paper's for every dataset, with nothing tuned.
shared:
  built_in: &built_in
    steps: 12_000
    eval_every: 2_000
    hidden_dim: 64
    batch_size: 128
    actor_learning_rate: 0.001
    critic_learning_rate: 0.001
  antmaze: &antmaze
    eval_episodes: 100
    reward_shift: -1
    eval_every: 100_000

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
  hopper-medium-v2: {}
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

  door-cloned-v1: {}
  door-expert-v1: {}
  door-human-v1: {}
  hammer-cloned-v1: {}
  hammer-expert-v1: {}
  hammer-human-v1: {}
  pen-cloned-v1: {}
  pen-expert-v1: {}
  pen-human-v1: {}
  relocate-cloned-v1: {}
  relocate-expert-v1: {}
  relocate-human-v1: {}
