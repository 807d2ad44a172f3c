"""Finding the lines of text files, and reading them at their offsets."""
