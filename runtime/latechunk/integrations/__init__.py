"""Adapters for LangChain and LlamaIndex. This module imports neither framework."""

from latechunk.integrations.chunk_embedder import MissingContextWarning

__all__ = ["MissingContextWarning"]
