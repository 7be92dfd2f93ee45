"""General helpers: array types, futures, atomic writes, serialization and system resources."""
