"""Selection of the component count, and the sign convention."""
