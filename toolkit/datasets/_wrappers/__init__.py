"""Datasets made of other datasets."""

__all__: list[str] = []
