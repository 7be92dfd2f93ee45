"""The sentence-transformers prompt names that denote a model's document and query prefixes."""

import re

# In order of precedence, as `normalize_prompt_name` returns them.
DOCUMENT_PROMPT_NAMES = (
    "document",
    "passage",
    "corpus",
    "search_document",
    "retrieval_document",
    "retrieval_passage",
)
QUERY_PROMPT_NAMES = ("query", "search_query", "retrieval_query")


def normalize_prompt_name(name: str) -> str:
    """Return `name` in lowercase, with an underscore for any separator."""
    return re.sub(r"[-. ]", "_", name.lower())
