"""One line of text for any value."""
