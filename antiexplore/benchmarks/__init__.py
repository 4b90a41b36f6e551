"""The benchmarks of `antiexplore bench`. They time the same code that training runs."""
