"""Text corpora and vocabularies."""

__all__: list[str] = []
