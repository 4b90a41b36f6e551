# Scores by the prior's conditioning, each scheme with the official grid of betas:
#   antiexplore table runs --sweep priors --pick beta --columns dataset
algorithm: sac_rnd
seed: [0, 1, 2]
prior: [gated, concat_first, concat_last, concat_full, film_first, film_last, film_full, bilinear_first,
  bilinear_last, bilinear_full, torch_bilinear_first, torch_bilinear_last, torch_bilinear_full]
grids:
  - dataset: [halfcheetah-medium-v2, halfcheetah-medium-expert-v2, halfcheetah-medium-replay-v2]
    beta: [0.001, 0.1, 0.3, 0.5, 0.8, 1, 2, 3, 4, 5, 6]
  - dataset: [hopper-medium-v2, hopper-medium-expert-v2, hopper-medium-replay-v2,
      walker2d-medium-v2, walker2d-medium-expert-v2, walker2d-medium-replay-v2]
    beta: [1, 3, 4, 5, 8, 9, 10, 13, 15, 20, 25]
