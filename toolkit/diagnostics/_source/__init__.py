"""The source of a running frame: its file, its statement, and what that statement reads."""
