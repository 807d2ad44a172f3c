"""Lingvo's text."""
