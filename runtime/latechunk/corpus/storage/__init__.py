"""The index format: Parquet shards, their writer and the vector cache."""
