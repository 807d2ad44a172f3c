"""A batch as the user gets it, and the forms that frameworks want it in."""
