"""What the program is in the middle of."""
