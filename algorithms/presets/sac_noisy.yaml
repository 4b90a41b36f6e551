# ε-greedy anneals over the first half of a run.
tasks:
  MountainCarContinuous-v0: {epsilon_steps: 2_000}
  antiexplore/PointMaze_Large-v0: {epsilon_steps: 8_000}
  antiexplore/PointMaze_Medium_NoGoal-v0: {epsilon_steps: 2_500}
