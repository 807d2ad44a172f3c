"""Each notation of a tree, from text or bytes and back. None of them opens a file."""
