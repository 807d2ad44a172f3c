"""Opening and saving config files."""
