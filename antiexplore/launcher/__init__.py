"""Sweep execution, on the local machine or on a Slurm cluster."""
