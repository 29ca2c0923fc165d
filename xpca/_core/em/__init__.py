"""Low-rank models of incomplete data: probabilistic PCA, fitted by expectation-maximization."""
