"""Autodiff, vectorization and compilation support for PyTorch and JAX, each loaded on demand."""
