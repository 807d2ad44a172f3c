"""The ways to write a tree down."""
