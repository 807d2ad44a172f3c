"""Where a `CachedDataset` keeps sequences: in memory, or on disk."""
