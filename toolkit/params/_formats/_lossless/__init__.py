"""The lossless text format."""
