"""Read and write tabular files in chunks."""
