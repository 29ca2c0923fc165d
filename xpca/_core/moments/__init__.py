"""Mergeable column statistics and cross-products."""
