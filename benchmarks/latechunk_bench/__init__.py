"""Benchmarks: parity with transformers, performance and retrieval quality."""
