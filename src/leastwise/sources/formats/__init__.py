"""Readers of files and in-memory containers, which yield raw cells and the format's metadata."""
