"""The data types that all layers share: requests, packed batches and vectors."""
