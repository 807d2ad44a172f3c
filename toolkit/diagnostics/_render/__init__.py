"""A report as text or HTML."""
