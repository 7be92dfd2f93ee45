"""The reference model in transformers, and `latechunk verify`."""
