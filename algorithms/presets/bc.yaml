shared:
  built_in: &built_in
    steps: 12_000
    eval_every: 2_000
    hidden_dim: 64
    batch_size: 128
    actor_learning_rate: 0.001

datasets:
  pendulum: *built_in
  swimmer: *built_in
