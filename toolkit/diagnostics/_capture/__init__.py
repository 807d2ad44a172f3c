"""From live exceptions and frames to plain data."""
