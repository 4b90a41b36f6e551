# The one example in jrl/agents/msg of google-research/google-research is for antmaze-large-diverse-v0.
# The other mazes reuse it. For locomotion, only double_q is published, so tune --beta there.
shared:
  built_in: &built_in
    steps: 12_000
    eval_every: 2_000
    hidden_dim: 64
    batch_size: 128
    actor_learning_rate: 0.001
    critic_learning_rate: 0.001
    alpha_learning_rate: 0.001
  locomotion: &locomotion
    double_q: true
  antmaze: &antmaze
    num_critics: 64
    beta: -8
    bc_steps: 50_000
    steps: 2_200_000
    eval_episodes: 100
    reward_scale: 4
    reward_shift: -2
    eval_every: 100_000

datasets:
  pendulum: *built_in
  swimmer: *built_in

  halfcheetah-expert-v2: *locomotion
  halfcheetah-full-replay-v2: *locomotion
  halfcheetah-medium-expert-v2: *locomotion
  halfcheetah-medium-replay-v2: *locomotion
  halfcheetah-medium-v2: *locomotion
  halfcheetah-random-v2: *locomotion
  hopper-expert-v2: *locomotion
  hopper-full-replay-v2: *locomotion
  hopper-medium-expert-v2: *locomotion
  hopper-medium-replay-v2: *locomotion
  hopper-medium-v2: *locomotion
  hopper-random-v2: *locomotion
  walker2d-expert-v2: *locomotion
  walker2d-full-replay-v2: *locomotion
  walker2d-medium-expert-v2: *locomotion
  walker2d-medium-replay-v2: *locomotion
  walker2d-medium-v2: *locomotion
  walker2d-random-v2: *locomotion

  antmaze-large-diverse-v0: *antmaze
  antmaze-large-diverse-v2: *antmaze
  antmaze-large-play-v2: *antmaze
  antmaze-medium-diverse-v2: *antmaze
  antmaze-medium-play-v2: *antmaze
  antmaze-umaze-diverse-v2: *antmaze
  antmaze-umaze-v2: *antmaze
