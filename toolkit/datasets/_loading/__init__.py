"""Batches of an epoch."""
