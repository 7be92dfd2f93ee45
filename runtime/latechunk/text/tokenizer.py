"""Tokenize text as the model expects it, and find the token span of each chunk."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Annotated, Self

import numpy as np
import tokenizers

from latechunk.core.batch import TokenSequence
from latechunk.core.requests import PrefixOverride
from latechunk.core.tokens import AnnotatedTokens
from latechunk.errors import LatechunkError, format_chunk_index
from latechunk.text.incremental_encoding import IncrementalEncoder
from latechunk.utils.array_types import IndexArray
from latechunk.utils.serialization import Key


@dataclass(frozen=True)
class TextFormat:
    """The input format of a model. Part of a bundle's manifest, and of its fingerprint."""

    document_prefix: Annotated[str, Key("document_prefix")]
    query_prefix: Annotated[str, Key("query_prefix")]
    query_token: Annotated[str | None, Key("query_token")] = None
    """An added token that starts every query."""
    separator: Annotated[str | None, Key("separator")] = None
    """The token between chunks, for a model that was trained with one."""
    special_tokens: Annotated[bool, Key("special_tokens")] = False
    """Whether the tokenizer's template, such as [CLS] and [SEP], is applied."""

    @property
    def lacks_prefixes(self) -> bool:
        """Whether both are empty in a model whose architecture does not determine them."""
        return not (self.document_prefix or self.query_prefix or self.separator)

    def format_prefixes(self) -> str:
        query_prefix = (self.query_token or "") + self.query_prefix
        return f"document {self.document_prefix!r}, query {query_prefix!r}"


@dataclass(frozen=True)
class DocumentTokens(TokenSequence):
    """A whole document. The span of an empty chunk is `[0, 0]`."""

    prefix_length: int
    """The number of special and prefix tokens before the text. Every window repeats them."""
    suffix_length: int
    """The number of special tokens after the text. Every window repeats them too."""
    boundaries: IndexArray
    """The index of each chunk's first token, even if it is empty, and the end of the text."""


class Tokenizer:
    def __init__(self, tokenizer_json: str, text_format: TextFormat) -> None:
        """Load `tokenizer_json`, the content of a `tokenizer.json`, for input in `text_format`."""
        self._format = text_format
        try:
            self._backend = tokenizers.Tokenizer.from_str(tokenizer_json)
        except Exception as error:  # the library raises nothing more specific
            raise LatechunkError(f"tokenizer.json could not be parsed: {error}") from error
        self.vocab_size: int = self._backend.get_vocab_size()
        self._backend.no_truncation()
        self._backend.no_padding()
        self._backend.encode_special_tokens = True  # special tokens in user input are plain text
        self._encoder = IncrementalEncoder(self._backend)

        probe = self._backend.encode("a", add_special_tokens=text_format.special_tokens)
        text_indices = [
            index for index, is_special in enumerate(probe.special_tokens_mask) if not is_special
        ]
        self._leading_ids: list[int] = probe.ids[: text_indices[0]]
        self._trailing_ids: list[int] = probe.ids[text_indices[-1] + 1 :]
        query_token_ids = self._get_added_token_ids(text_format.query_token)
        self._query_leading_ids = self._leading_ids + query_token_ids
        self._get_added_token_ids(text_format.separator)  # raises if it is undefined
        self._pools_prefix = text_format.separator is None

    def override_prefix(self, prefix: PrefixOverride | None) -> Self:
        """Return a tokenizer that gives queries and documents `prefix`. It shares the backend."""
        if prefix is None:
            return self
        tokenizer = copy.copy(self)
        is_query = prefix == "query"
        text = self._format.query_prefix if is_query else ""
        tokenizer._format = replace(self._format, document_prefix=text, query_prefix=text)
        leading_ids = self._query_leading_ids if is_query else self._leading_ids
        tokenizer._leading_ids = tokenizer._query_leading_ids = leading_ids
        tokenizer._pools_prefix = True
        return tokenizer

    def count_tokens(self, text: str) -> int:
        """Return the number of tokens in `text`, without a prefix or special tokens."""
        return len(self._backend.encode_batch_fast([text], add_special_tokens=False)[0])

    def encode_query(self, text: str) -> TokenSequence:
        """Tokenize the query `text`. Its one span covers every token, including the prefix."""
        prefixed_text = self._format.query_prefix + text
        [encoding] = self._backend.encode_batch_fast([prefixed_text], add_special_tokens=False)
        ids = np.array(self._query_leading_ids + encoding.ids + self._trailing_ids, np.int64)
        return TokenSequence(ids, np.array([[0, len(ids)]], np.int64))

    def pools_whole_sequence(self, chunks: Sequence[str]) -> bool:
        """Return whether a document of `chunks` is pooled as sentence-transformers pools a text."""
        return self._pools_prefix and len(chunks) == 1 and bool(chunks[0])

    def annotate_tokens(
        self, text: str, prefix: PrefixOverride | None, add_special_tokens: bool
    ) -> AnnotatedTokens:
        """Return the tokens that the model receives for the document `text` with `prefix`."""
        tokenizer = self.override_prefix(prefix)
        text = tokenizer._format.document_prefix + text
        ids, offsets = map(np.concatenate, zip(*self._encoder.iter_segments(text), strict=True))
        # The query token follows the template's tokens, and belongs to the prefix.
        leading_ids = tokenizer._leading_ids[0 if add_special_tokens else len(self._leading_ids) :]
        trailing_ids = self._trailing_ids if add_special_tokens else []
        leading, trailing = (
            [(token_id, self._backend.id_to_token(token_id) or "") for token_id in token_ids]
            for token_ids in (leading_ids, trailing_ids)
        )
        return AnnotatedTokens(text, ids, offsets, leading, trailing)

    def decode_ids(self, ids: Sequence[int]) -> str:
        """Return the text whose tokens, with special tokens and no prefix, are exactly `ids`."""
        if ids and not 0 <= min(ids) <= max(ids) < self.vocab_size:
            raise LatechunkError(f"a token id must be from 0 to {self.vocab_size - 1:,}")
        text: str = self._backend.decode(ids, skip_special_tokens=True)
        if self.override_prefix("none").encode_query(text).ids.tolist() != list(ids):
            raise LatechunkError(
                "the token ids are not this model's encoding of a text with its special tokens"
            )
        return text

    def encode_document(
        self,
        chunks: Sequence[str],
        *,
        from_raw_text: bool = False,
        target_chunks: range | None = None,
    ) -> DocumentTokens:
        """Tokenize `chunks`, of which those outside `target_chunks` are only context.

        A chunk's span runs over the tokens that overlap its characters. If `pools_whole_sequence`,
        it also covers the prefix and the special tokens. Chunks `from_raw_text` are slices of one
        text, so no space is inserted between them.
        """
        prefix = self._format.document_prefix
        separators = self._get_separators(chunks, from_raw_text)
        text = prefix + "".join(chain.from_iterable(zip(separators, chunks, strict=True)))
        lengths = np.fromiter(map(len, chunks), np.int64, len(chunks))
        ends = len(prefix) + np.cumsum(lengths + np.fromiter(map(len, separators), np.int64))
        starts = ends - lengths

        # The extra range locates the first token after the prefix.
        id_segments, spans = self._encode_ranges(
            text, np.append(starts, len(prefix)), np.append(ends, len(prefix))
        )
        prefix_token_count, spans = int(spans[-1, 0]), spans[:-1]
        has_tokens = (lengths > 0) & (spans[:, 0] < spans[:, 1])
        # BERT's tokenizer drops whitespace, and such a chunk counts as empty.
        targets = range(len(chunks)) if target_chunks is None else target_chunks
        is_dropped = ((lengths > 0) & ~has_tokens)[targets.start : targets.stop]
        if self._format.separator and is_dropped.any():
            name = format_chunk_index(int(is_dropped.argmax()))
            raise LatechunkError(f"{name} is not empty, but the tokenizer drops all of it")

        leading_count = len(self._leading_ids)
        boundaries = np.append(spans[:, 0], sum(map(len, id_segments))) + leading_count
        ids = np.concatenate(
            [
                np.array(self._leading_ids, np.int64),
                *id_segments,
                np.array(self._trailing_ids, np.int64),
            ]
        )
        spans = np.where(has_tokens[:, None], spans + leading_count, 0)
        if self.pools_whole_sequence(chunks):
            spans[0] = 0, len(ids)
        return DocumentTokens(
            ids=ids,
            spans=spans,
            prefix_length=leading_count + prefix_token_count,
            suffix_length=len(self._trailing_ids),
            boundaries=boundaries,
        )

    def _encode_ranges(
        self, text: str, starts: IndexArray, ends: IndexArray
    ) -> tuple[list[IndexArray], IndexArray]:
        """Return the token ids of `text` in segments, and the token span of each character range.

        A span runs from the first token that ends after `starts[i]` through the last token that
        starts before `ends[i]`. Offsets are kept for one segment at a time.
        """
        id_segments, spans, token_count = [], np.zeros((len(starts), 2), np.int64), 0
        for ids, offsets in self._encoder.iter_segments(text):
            token_starts, token_ends = _make_offsets_monotonic(offsets, len(text))
            is_pending = spans[:, 0] == token_count
            spans[:, 0] += is_pending * np.searchsorted(token_ends, starts, "right")
            stops = np.searchsorted(token_starts, ends)
            spans[:, 1] = np.where(stops, token_count + stops, spans[:, 1])
            id_segments.append(ids)
            token_count += len(ids)
        return id_segments, spans

    def _get_separators(self, chunks: Sequence[str], from_raw_text: bool) -> list[str]:
        """Return the text to insert before each of `chunks`."""
        if self._format.separator is not None:
            return [self._format.separator if index else "" for index in range(len(chunks))]
        separators, last_character = [], " "
        for chunk in chunks:
            needs_space = chunk and not (
                from_raw_text or last_character.isspace() or chunk[0].isspace()
            )
            separators.append(" " if needs_space else "")
            last_character = chunk[-1:] or last_character
        return separators

    def _get_added_token_ids(self, token: str | None) -> list[int]:
        if token is None:
            return []
        if (token_id := self._backend.token_to_id(token)) is None:
            raise LatechunkError(f"tokenizer.json does not define the model's token {token!r}")
        return [token_id]


def _make_offsets_monotonic(offsets: IndexArray, text_length: int) -> tuple[IndexArray, IndexArray]:
    """Return sorted starts and ends. Normalization can reorder `offsets`, or leave them empty."""
    is_nonempty = offsets[:, 1] > offsets[:, 0]
    starts = np.minimum.accumulate(np.where(is_nonempty, offsets[:, 0], text_length)[::-1])[::-1]
    return starts, np.maximum.accumulate(np.where(is_nonempty, offsets[:, 1], 0))
