"""Reading and changing the settings of a tree."""
