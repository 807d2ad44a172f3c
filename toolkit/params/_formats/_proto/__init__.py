"""The protocol buffer format."""
