"""Getting a run to a tracker, apart from the training loop."""
