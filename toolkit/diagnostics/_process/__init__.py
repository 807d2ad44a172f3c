"""Reports for every way that a process or its workers can fail."""
