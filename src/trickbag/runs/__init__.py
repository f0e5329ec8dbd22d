"""The run folder's format: its files, their versions and its lock."""
