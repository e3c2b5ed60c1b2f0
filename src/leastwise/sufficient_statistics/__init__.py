"""Mergeable cross-products of the rows. Later stages can estimate from them without reading the rows."""
