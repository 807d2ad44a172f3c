"""RETURNN's HDF files."""
