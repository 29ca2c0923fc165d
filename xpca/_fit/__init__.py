"""`fit` and its individual steps."""
