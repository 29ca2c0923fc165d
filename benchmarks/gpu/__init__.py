"""Benchmarks of xpca on a GPU, beside other libraries. Run ``python -m benchmarks.gpu --help``."""
