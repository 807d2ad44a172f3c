"""What `toolkit data` does with a dataset. Each part returns plain data, and prints nothing."""
