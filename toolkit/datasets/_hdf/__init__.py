"""RETURNN's HDF files."""

__all__: list[str] = []
