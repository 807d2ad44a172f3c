"""What a run's folder says about the run."""
