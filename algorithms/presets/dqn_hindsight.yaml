tasks:
  antiexplore/PixelMaze*-v0: {beta: 0.1}
