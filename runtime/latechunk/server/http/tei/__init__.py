"""The routes of Hugging Face's Text Embeddings Inference (TEI)."""
