"""Measure an OpenAI-compatible or Text Embeddings Inference (TEI) service over HTTP."""
