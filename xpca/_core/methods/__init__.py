"""Methods that compute the spectrum of a matrix, and their cost model."""
