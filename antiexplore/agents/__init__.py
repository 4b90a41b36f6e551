"""Base classes and shared components of the algorithms. Algorithm files import them from `authoring`."""
