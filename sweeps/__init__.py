"""Built-in sweep files."""
