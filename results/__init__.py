"""Published scores, and our own measurements."""
