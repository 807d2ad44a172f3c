"""Audio corpora and feature archives."""

__all__: list[str] = []
