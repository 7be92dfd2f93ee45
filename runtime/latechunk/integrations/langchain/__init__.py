"""The LangChain adapter."""

from latechunk.errors import require_extra

with require_extra("langchain"):
    from latechunk.integrations.langchain.embeddings import LatechunkEmbeddings

__all__ = ["LatechunkEmbeddings"]
