"""Text corpora and vocabularies."""
