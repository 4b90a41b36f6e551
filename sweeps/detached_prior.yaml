# FiLM and concatenation, with the prior detached and not, each at its own beta. First, for each of the three datasets:
#   antiexplore data regenerate hopper-medium-v2 --steps 2e5
# Seed 20 selects each beta, and seeds 21, 22 and 23 are reported:
#   antiexplore table runs --sweep detached_prior --pick beta --held-out 21,22,23
algorithm: sac_rnd
dataset:
  - &halfcheetah data/halfcheetah-medium-v2-regenerated.hdf5
  - &hopper data/hopper-medium-v2-regenerated.hdf5
  - &walker2d data/walker2d-medium-v2-regenerated.hdf5
units: standard
steps: 8_000
hidden_dim: 64
batch_size: 128
alpha_learning_rate: 0.01
# A narrow predictor needs longer pretraining to separate the dataset's actions from uniform ones as a full-size one does.
rnd_pretrain_steps: 5_000
rnd_learning_rate: 0.001
eval_every: 8_000
log_every: 2_000
compile: true
seed: [21, 22, 23]
grids:
  # The search. Concatenation's bonus is several times smaller than FiLM's.
  - {seed: 20, detach_prior: [true, false], beta: [1, 5, 25]}
  - {seed: 20, detach_prior: [true, false], beta: [4, 20, 100], prior: concat_first, predictor: concat_first}
  # The betas that the search chose.
  - {dataset: [*halfcheetah, *hopper], detach_prior: [true, false], beta: 25}
  - {dataset: *walker2d, beta: 5}
  - {dataset: *walker2d, detach_prior: false, beta: 25}
  - {dataset: *halfcheetah, detach_prior: [true, false], beta: 100, prior: concat_first, predictor: concat_first}
  - {dataset: *hopper, beta: 4, prior: concat_first, predictor: concat_first}
  - {dataset: *hopper, detach_prior: false, beta: 20, prior: concat_first, predictor: concat_first}
  - {dataset: *walker2d, beta: 20, prior: concat_first, predictor: concat_first}
  - {dataset: *walker2d, detach_prior: false, beta: 100, prior: concat_first, predictor: concat_first}
