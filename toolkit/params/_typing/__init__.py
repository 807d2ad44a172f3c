"""Annotations: whether a value suits one, and reading text or a file's value by one."""
