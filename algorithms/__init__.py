"""The algorithms, one runnable file each."""
