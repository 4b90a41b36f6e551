"""The catalogue of datasets and their cards."""
