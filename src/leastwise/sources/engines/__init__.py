"""Map-reduce over batches of tables, on threads, Dask or Spark."""
