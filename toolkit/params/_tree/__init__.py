"""A node's state, and how its values are spelled and compared."""
