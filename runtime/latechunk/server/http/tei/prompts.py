"""Resolve the prompt of a TEI request, and the queue that serves it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from latechunk.core.prompts import DOCUMENT_PROMPT_NAMES, QUERY_PROMPT_NAMES, normalize_prompt_name
from latechunk.core.requests import PrefixOverride, Task
from latechunk.errors import LatechunkError
from latechunk.server.http.options import HttpOptions
from latechunk.server.http.served_model import ServedModel

_MAX_UNLABELED_QUERY_BYTES = 512


@dataclass(frozen=True)
class Prompt:
    prefix: PrefixOverride | None = "none"
    """None selects the model's document prefix."""
    text: str = ""
    """A literal text that precedes each input."""

    @classmethod
    def from_options(cls, options: HttpOptions) -> Self:
        """Return the prompt for requests that name none."""
        if options.default_prompt_name is None:
            return cls(text=options.default_prompt or "")
        return cls.from_name(options.default_prompt_name)

    @classmethod
    def from_name(cls, name: str) -> Self:
        """Return the model's query or document prefix, which the prompt `name` denotes."""
        normalized_name = normalize_prompt_name(name[:100])
        if normalized_name in QUERY_PROMPT_NAMES:
            return cls("query")
        if normalized_name in DOCUMENT_PROMPT_NAMES:
            return cls(None)
        raise LatechunkError(f"prompt_name={name[:100]!r} must be query or document")

    def select_task(self, model: ServedModel, texts: Sequence[str]) -> Task:
        """Return the queue for `texts`. The vectors are the same in both.

        Queries have priority, but must fit one pass. Without a prompt name, a single short text
        is probably a query.
        """
        if self.prefix is None:
            return "documents"
        if model.default_input_type == "query":
            return "queries"
        if model.info.only_for:
            return "queries" if self.prefix == "query" else model.info.only_for
        max_bytes = model.info.long_window // 2  # a byte is rarely more than one token
        if self.prefix == "none":
            max_bytes = min(max_bytes, _MAX_UNLABELED_QUERY_BYTES) if len(texts) == 1 else 0
        is_short = all(
            len(text) <= max_bytes and len(text.encode(errors="replace")) <= max_bytes
            for text in texts
        )
        return "queries" if is_short else "documents"
