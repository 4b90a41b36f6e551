# Sensitivity to the bonus coefficient beta, for the paper's prior and for its naive baseline.
algorithm: sac_rnd
dataset: swimmer
seed: [10, 11, 12, 13, 14]
beta: [0, 5, 15, 45]
prior: [concat_first, film_last]
