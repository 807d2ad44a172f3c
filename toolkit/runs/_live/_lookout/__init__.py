"""Watching a rank from beside its loop: for a stall, and requests to stop or show its stack."""
