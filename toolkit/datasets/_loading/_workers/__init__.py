"""Fetching batches ahead, in other processes."""
