# ICM's feature types in a pixel maze with moving distractors. Beta 0 is DQN with no bonus.
algorithm: dqn_icm
seed: [10, 11, 12, 13, 14, 15]
grids:
  - {env: antiexplore/PixelMaze_Distractors_NoGoal-v0, features: [inverse, random, vae, infovae, pixels]}
  - {env: antiexplore/PixelMaze_NoGoal-v0, features: [inverse, pixels]}
  - {env: [antiexplore/PixelMaze_Distractors_NoGoal-v0, antiexplore/PixelMaze_NoGoal-v0], features: pixels, beta: 0}
