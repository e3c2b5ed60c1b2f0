"""Read data sources as batches of typed columns, through one map-reduce interface.

`formats` reads raw cells, `parsing` infers a schema and converts them, and `engines` maps and merges.
"""
