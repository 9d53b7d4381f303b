"""JSON Lines and Parquet shards, read in place: on disk, or behind an fsspec URL."""
