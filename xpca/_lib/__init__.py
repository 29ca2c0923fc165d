"""Utilities with no knowledge of PCA."""
