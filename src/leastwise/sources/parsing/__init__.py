"""Infer a schema from a sample of cells, and convert raw batches to typed columns with it."""
