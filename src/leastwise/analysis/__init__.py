"""Interpretation and diagnostics of a fit, as tables and text."""
