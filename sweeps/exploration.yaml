# Every method on the sparse tasks. sac_noisy with entropy is plain SAC.
mode: online
env: MountainCarContinuous-v0
seed: [10, 11, 12, 13, 14, 15, 16, 17, 18, 19]
grids:
  - algorithm: &others [edac, sac_n, sac_drnd, sac_hindsight, sac_rnd]
    env: &maze antiexplore/PointMaze_Large-v0
    seed: &held_out [20, 21, 22, 23, 24, 25, 26, 27, 28, 29]  # the other seeds were used to choose the maze's goal
  - {algorithm: sac_icm, features: &features [inverse, random, vae], env: *maze, seed: *held_out}
  - algorithm: sac_noisy
    exploration: &noises [entropy, epsilon_greedy, independent, factorised]
    env: *maze
    seed: *held_out
  - {algorithm: *others}
  - {algorithm: sac_icm, features: *features}
  - {algorithm: sac_noisy, exploration: *noises}
  - {algorithm: sac_rnd, beta: 0}
