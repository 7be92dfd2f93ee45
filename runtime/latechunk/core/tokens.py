"""The tokenizer as the HTTP API sees it. The launcher supplies the implementation."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from latechunk.core.requests import PrefixOverride
from latechunk.utils.array_types import IndexArray


class AnnotatedTokens(NamedTuple):
    text: str
    """The input, with its prefix."""
    ids: IndexArray
    offsets: IndexArray
    """Each token's start and end in `text`, in characters."""
    leading_tokens: Sequence[tuple[int, str]]
    """The id and content of each special token before `text`."""
    trailing_tokens: Sequence[tuple[int, str]]


class TokenCodec(Protocol):
    def annotate_tokens(
        self, text: str, prefix: PrefixOverride | None, add_special_tokens: bool
    ) -> AnnotatedTokens: ...

    def decode_ids(self, ids: Sequence[int]) -> str: ...
