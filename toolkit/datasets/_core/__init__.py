"""`Rows`, the one interface between sources, wrappers and the loader, and its helpers."""
