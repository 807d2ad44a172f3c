"""Random draws inside a source, and the subwords that are drawn."""
