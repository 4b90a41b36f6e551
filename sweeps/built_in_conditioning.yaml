# Scores by conditioning at a laptop's size: each scheme as the prior, and then as the predictor.
algorithm: sac_rnd
seed: [10, 11, 12, 13, 14]
eval_every: 12_000
log_every: 4_000
grids:
  - dataset: swimmer
    beta: [5, 15, 45]
    prior: &schemes [gated, concat_first, concat_last, concat_full, film_first, film_last, film_full,
      bilinear_first, bilinear_last, bilinear_full, torch_bilinear_first,
      torch_bilinear_last, torch_bilinear_full]
  - dataset: swimmer
    beta: [5, 15, 45]
    predictor: *schemes
  - dataset: pendulum
    prior: *schemes
  - dataset: pendulum
    predictor: *schemes
