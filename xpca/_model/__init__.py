"""The fitted model: attributes, scoring, display and serialization."""
