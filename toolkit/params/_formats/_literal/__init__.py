"""One value as a line of Python-like text."""
