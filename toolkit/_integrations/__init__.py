"""One module for each outside library whose loop or format the toolkit joins."""
