"""Retrieval quality. `docs/evaluation.md` defines the metrics and the formats."""
