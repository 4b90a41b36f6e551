"""The files that a run writes: their formats, and how saved runs are found and read."""
