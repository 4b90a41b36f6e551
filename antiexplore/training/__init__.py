"""Training of planned runs: the loop, data collection, checkpointing and logging."""
