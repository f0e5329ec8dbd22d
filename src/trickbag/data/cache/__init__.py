"""Decode once: the pixel cache, and streaming for what it cannot hold."""
