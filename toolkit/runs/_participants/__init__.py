"""What takes part in a run, and hears its events."""
