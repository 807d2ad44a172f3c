"""A tree as it is shown, compared and exported."""
