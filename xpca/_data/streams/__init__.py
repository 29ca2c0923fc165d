"""Sources that provide their rows in chunks."""
