"""Loads D4RL, Minari, OGBench, built-in and user data into one validated `Dataset` type."""
