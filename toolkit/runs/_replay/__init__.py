"""Making a failure happen again, and finding its cause."""
