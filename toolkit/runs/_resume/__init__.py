"""Going on with a run: its saved config, its script, and the sequences that it leaves out."""
