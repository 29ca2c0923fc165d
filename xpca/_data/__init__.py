"""Convert user input to a `Source`: labeled arrays, in memory or in chunks."""
