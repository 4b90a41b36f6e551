# D4RL and OGBench: the README of seohongpark/fql, which has no hyperparameters for D4RL's locomotion.
shared:
  built_in: &built_in
    steps: 12_000
    eval_every: 2_000
    hidden_dim: 64
    batch_size: 128
    actor_learning_rate: 0.001
    critic_learning_rate: 0.001
  antmaze: &antmaze
    eval_episodes: 50
    reward_shift: -1
    eval_every: 100_000
  adroit: &adroit
    target_aggregate: min
    eval_episodes: 50
  ogbench: &ogbench
    steps: 1_000_000
    eval_episodes: 50
    eval_every: 100_000

datasets:
  pendulum: *built_in
  swimmer: *built_in

  antmaze-large-diverse-v2: {<<: *antmaze, alpha: 3}
  antmaze-large-play-v2: {<<: *antmaze, alpha: 3}
  antmaze-medium-diverse-v2: {<<: *antmaze, alpha: 10}
  antmaze-medium-play-v2: {<<: *antmaze, alpha: 10}
  antmaze-umaze-diverse-v2: {<<: *antmaze, alpha: 10}
  antmaze-umaze-v2: {<<: *antmaze, alpha: 10}

  door-cloned-v1: {<<: *adroit, alpha: 30000}
  door-expert-v1: {<<: *adroit, alpha: 30000}
  door-human-v1: {<<: *adroit, alpha: 30000}
  hammer-cloned-v1: {<<: *adroit, alpha: 10000}
  hammer-expert-v1: {<<: *adroit, alpha: 30000}
  hammer-human-v1: {<<: *adroit, alpha: 30000}
  pen-cloned-v1: {<<: *adroit, alpha: 10000}
  pen-expert-v1: {<<: *adroit, alpha: 3000}
  pen-human-v1: {<<: *adroit, alpha: 10000}
  relocate-cloned-v1: {<<: *adroit, alpha: 30000}
  relocate-expert-v1: {<<: *adroit, alpha: 30000}
  relocate-human-v1: {<<: *adroit, alpha: 10000}

  # Each entry applies to all five tasks of its dataset.
  antmaze-giant-navigate-singletask-v0: {<<: *ogbench, alpha: 10, gamma: 0.995, target_aggregate: min}
  antmaze-large-navigate-singletask-v0: {<<: *ogbench, alpha: 10, target_aggregate: min}
  antsoccer-arena-navigate-singletask-v0: {<<: *ogbench, alpha: 10, gamma: 0.995}
  cube-double-play-singletask-v0: {<<: *ogbench, alpha: 300}
  cube-single-play-singletask-v0: {<<: *ogbench, alpha: 300}
  humanoidmaze-large-navigate-singletask-v0: {<<: *ogbench, alpha: 30, gamma: 0.995}
  humanoidmaze-medium-navigate-singletask-v0: {<<: *ogbench, alpha: 30, gamma: 0.995}
  puzzle-3x3-play-singletask-v0: {<<: *ogbench, alpha: 1000}
  puzzle-4x4-play-singletask-v0: {<<: *ogbench, alpha: 1000}
  scene-play-singletask-v0: {<<: *ogbench, alpha: 300}
