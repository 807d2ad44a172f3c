"""The batches of an epoch, for any rank: planned ahead, or cut from a stream."""
