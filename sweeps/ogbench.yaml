# FQL and behavior cloning on the default task of each OGBench dataset that FQL's paper uses.
# It needs the ogbench extra. The table's figure to compare is the success rate.
algorithm: [bc, fql]
seed: [0, 1, 2, 3]
steps: 1_000_000
eval_every: 100_000
eval_episodes: 50
dataset:
  - antmaze-large-navigate-singletask-task1-v0
  - antmaze-giant-navigate-singletask-task1-v0
  - humanoidmaze-medium-navigate-singletask-task1-v0
  - humanoidmaze-large-navigate-singletask-task1-v0
  - antsoccer-arena-navigate-singletask-task4-v0
  - cube-single-play-singletask-task2-v0
  - cube-double-play-singletask-task2-v0
  - scene-play-singletask-task2-v0
  - puzzle-3x3-play-singletask-task4-v0
  - puzzle-4x4-play-singletask-task4-v0
