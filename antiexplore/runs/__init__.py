"""Turns options into runs: finds the algorithm and the dataset, and identifies each run on disk."""
