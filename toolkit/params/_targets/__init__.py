"""Finding the classes and functions that a config names, and what they take."""
