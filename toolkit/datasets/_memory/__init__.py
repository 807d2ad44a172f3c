"""Datasets that need no files."""
