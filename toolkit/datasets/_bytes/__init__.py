"""The one way from a source to bytes, whether they lie in a local file or at a URL."""
