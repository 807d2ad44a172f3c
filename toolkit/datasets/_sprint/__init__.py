"""Data of the speech recognizer RASR (Sprint): from its cache files, or from the program."""
