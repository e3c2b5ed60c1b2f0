"""Builds design matrices from a formula and batches of columns."""
