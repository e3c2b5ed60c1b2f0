"""Minimisation of the Huber and pinball losses, in a few passes over any number of rows."""
