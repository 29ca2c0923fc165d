"""Code that several analysis functions share."""
