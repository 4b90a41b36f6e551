tasks:
  antiexplore/PointMaze_Large-v0: {beta: 2}
  antiexplore/PointMaze_Medium_NoGoal-v0: {beta: 0.3}
