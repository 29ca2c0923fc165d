"""The `analyze` workflow: its results, their diagnostics, and the reports that present them."""
