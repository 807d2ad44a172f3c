"""Nodes that stand for a call: their schema, checks, overrides and building."""
