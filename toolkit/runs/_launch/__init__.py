"""Starting runs from configs: one, again, or a sweep."""
