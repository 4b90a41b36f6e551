# The paper's conditioning against its naive baseline, each at its own best beta. Seeds 0 and 1 choose that beta, and the others test it:
#   antiexplore table runs --sweep own_betas --pick beta --held-out 2,3,4,5,6
# small_table.yaml has the commands that generate the hopper set.
algorithm: sac_rnd
units: standard
hidden_dim: 64
batch_size: 128
eval_episodes: 20
actor_learning_rate: 0.001
critic_learning_rate: 0.001
alpha_learning_rate: 0.001
dataset: [car, reach, reach-mixed, swing, tank]
steps: 10_000
eval_every: 30_000
seed: [2, 3, 4, 5, 6]
grids:
  # The search.
  - {seed: [0, 1], beta: [0.03, 0.1, 0.3, 1, 3, 10, 30]}
  - {seed: [0, 1], beta: [0.03, 0.1, 0.3, 1, 3, 10, 30], prior: concat_first, predictor: concat_first}
  - {dataset: &hopper data/hopper-full-replay-v2-regenerated.hdf5, steps: 30_000, seed: [0, 1], beta: [0.3, 1, 3, 10, 30]}
  - {dataset: *hopper, steps: 30_000, seed: [0, 1], beta: [0.3, 1, 3, 10, 30], prior: concat_first, predictor: concat_first}
  # The same SAC with no bonus.
  - {algorithm: sac_n, num_critics: 2, critic_layernorm: true, seed: &all [0, 1, 2, 3, 4, 5, 6]}
  - {algorithm: sac_n, num_critics: 2, critic_layernorm: true, seed: *all, dataset: *hopper, steps: 30_000}
  # The betas that the search chose.
  - {dataset: [reach, tank], beta: 0.03}
  - {dataset: swing, beta: 0.1}
  - {dataset: reach-mixed, beta: 1}
  - {dataset: car, beta: 10}
  - {dataset: *hopper, steps: 30_000, beta: 1}
  - {dataset: [reach, tank], beta: 0.03, prior: concat_first, predictor: concat_first}
  - {dataset: [car, swing], beta: 0.3, prior: concat_first, predictor: concat_first}
  - {dataset: reach-mixed, beta: 3, prior: concat_first, predictor: concat_first}
  - {dataset: *hopper, steps: 30_000, beta: 10, prior: concat_first, predictor: concat_first}
