"""The files that list the utterances of an `AudioDataset`."""
