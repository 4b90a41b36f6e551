# NoisyNet against ε-greedy, for a hundredth of MinAtar's standard length. It needs the extra minatar.
algorithm: dqn
mode: online
env: MinAtar/Breakout-v1
exploration: [epsilon_greedy, factorised]
seed: [10, 11, 12, 13]
steps: 50_000
steps_per_update: 4
epsilon_steps: 15_000
target_every: 200
learning_rate: 0.001
eval_every: 10_000
eval_episodes: 30
