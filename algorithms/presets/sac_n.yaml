# Locomotion: the configs of tinkoff-ai/lb-sac. The other families: those of corl-team/CORL.
shared:
  built_in: &built_in
    steps: 12_000
    eval_every: 2_000
    hidden_dim: 64
    batch_size: 128
    actor_learning_rate: 0.001
    critic_learning_rate: 0.001
    alpha_learning_rate: 0.001

datasets:
  pendulum: *built_in
  swimmer: *built_in

  halfcheetah-expert-v2: {num_critics: 10}
  halfcheetah-full-replay-v2: {num_critics: 10}
  halfcheetah-medium-expert-v2: {num_critics: 10}
  halfcheetah-medium-replay-v2: {num_critics: 10}
  halfcheetah-medium-v2: {num_critics: 10}
  halfcheetah-random-v2: {num_critics: 10}

  hopper-expert-v2: {num_critics: 500}
  hopper-full-replay-v2: {num_critics: 200}
  hopper-medium-expert-v2: {num_critics: 200}
  hopper-medium-replay-v2: {num_critics: 200}
  hopper-medium-v2: {num_critics: 500}
  hopper-random-v2: {num_critics: 500}

  walker2d-expert-v2: {num_critics: 100}
  walker2d-full-replay-v2: {num_critics: 20}
  walker2d-medium-expert-v2: {num_critics: 20}
  walker2d-medium-replay-v2: {num_critics: 20}
  walker2d-medium-v2: {num_critics: 20}
  walker2d-random-v2: {num_critics: 20}

  antmaze-large-diverse-v2: {num_critics: 25, precision: float32}
  antmaze-large-play-v2: {num_critics: 25, precision: float32}
  antmaze-medium-diverse-v2: {num_critics: 25, precision: float32}
  antmaze-medium-play-v2: {num_critics: 25, precision: float32}
  antmaze-umaze-diverse-v2: {num_critics: 25, precision: float32}
  antmaze-umaze-v2: {num_critics: 25, precision: float32}

  maze2d-large-v1: {num_critics: 25}
  maze2d-medium-v1: {num_critics: 25}
  maze2d-umaze-v1: {num_critics: 25}

  pen-cloned-v1: {num_critics: 100}
  pen-expert-v1: {num_critics: 100}
  pen-human-v1: {num_critics: 100}

  door-cloned-v1: {num_critics: 100}
  door-expert-v1: {num_critics: 100}
  door-human-v1: {num_critics: 100}

  hammer-cloned-v1: {num_critics: 100}
  hammer-expert-v1: {num_critics: 100}
  hammer-human-v1: {num_critics: 100}

  relocate-cloned-v1: {num_critics: 100}
  relocate-expert-v1: {num_critics: 100}
  relocate-human-v1: {num_critics: 100}
