"""Creation of datasets from policies, from online runs, and from D4RL's collection procedures."""
