"""A report as plain data."""
