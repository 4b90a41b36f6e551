"""Experiments that `antiexplore study` runs, mostly replications from the SAC-RND and exploration papers."""
