"""Tokenize a long text in segments, with the ids and offsets of a single `encode` call.

`tokenizers` allocates hundreds of bytes per input character. Its model encodes each pre-token (a
word, or an added token) independently, and its pre-tokenizers scan from left to right, so two
segments can be joined at a pre-token boundary under two conditions:

- Truncation did not move the boundary. It can cut an added token, and change the two pre-tokens
  that end there: a pattern such as `\\s*[\\r\\n]+` backtracks, and NFC composes across marks.
- The next segment reproduces the boundary, although a tokenizer may prepend a space to its input.
  So it starts one pre-token earlier, and the overlap is tokenized again and compared.

A segment without such a boundary grows, so memory is proportional to the longest pre-token.
"""

from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

import numpy as np
import tokenizers

from latechunk.utils.array_types import IndexArray

SEGMENT_CHARACTERS = 2**16

_GROWTH_FACTOR = 4
_UNSTABLE_PRE_TOKENS = 2


class EncodedSegment(NamedTuple):
    ids: IndexArray
    offsets: IndexArray
    """Each token's start and end in the whole text, in characters."""


class _SplitPoint(NamedTuple):
    token_index: int
    """The first token of this segment that the next segment provides."""
    next_start: int
    """The character offset of the next segment."""
    next_token_index: int
    """The index of the same token in the next segment."""


class IncrementalEncoder:
    """Encodes text with `backend`, about `segment_length` characters at a time."""

    def __init__(
        self, backend: tokenizers.Tokenizer, segment_length: int = SEGMENT_CHARACTERS
    ) -> None:
        self._backend, self._segment_length = backend, segment_length
        added_tokens = backend.get_added_tokens_decoder().values()
        # A token covers at least one byte, so this many tokens cover any truncated added token.
        self._margin_tokens = max((len(t.content.encode()) for t in added_tokens), default=1)
        # An `lstrip` token absorbs any amount of preceding whitespace, which no margin covers.
        self._can_split = not any(token.lstrip and not token.special for token in added_tokens)

    def iter_segments(self, text: str) -> Iterator[EncodedSegment]:
        """Yield the tokens of `text` in order, without special tokens."""
        start, first_token, length = 0, 0, self._segment_length
        while self._can_split and (end := start + length) < len(text):
            segment, word_starts = self._encode_with_word_starts(text, start, end)
            split = self._find_split_point(text, end, segment, word_starts)
            if split is None or split.token_index <= first_token:
                length *= _GROWTH_FACTOR
                continue
            yield _slice_segment(segment, first_token, split.token_index)
            start, first_token = split.next_start, split.next_token_index
            length = self._segment_length
        yield _slice_segment(_to_segment(self._encode(text[start:]), start), first_token)

    def _find_split_point(
        self, text: str, end: int, segment: EncodedSegment, word_starts: IndexArray
    ) -> _SplitPoint | None:
        """Return the last safe pre-token boundary of `segment`, which is truncated at `end`."""
        token_count = len(segment.ids)
        candidates = word_starts[word_starts < token_count - self._margin_tokens]
        if len(candidates) < _UNSTABLE_PRE_TOKENS + 2:
            return None
        context_index, token_index = candidates[-_UNSTABLE_PRE_TOKENS - 2 :][:2].tolist()
        next_start = int(segment.offsets[context_index, 0])
        overlap, overlap_word_starts = self._encode_with_word_starts(text, next_start, end)
        next_token_index = len(overlap.ids) - (token_count - token_index)
        expected = _slice_segment(segment, token_index)
        actual = _slice_segment(overlap, next_token_index)
        if next_token_index in overlap_word_starts and all(map(np.array_equal, actual, expected)):
            return _SplitPoint(token_index, next_start, next_token_index)
        return None

    def _encode_with_word_starts(
        self, text: str, start: int, end: int
    ) -> tuple[EncodedSegment, IndexArray]:
        """Return the tokens of `text[start:end]`, and the index of each pre-token's first one."""
        encoding = self._encode(text[start:end])
        word_ids = np.array(encoding.word_ids, np.int64)
        return _to_segment(encoding, start), np.flatnonzero(np.diff(word_ids, prepend=-1))

    def _encode(self, text: str) -> tokenizers.Encoding:
        # Unlike `encode`, `encode_batch` releases the GIL.
        [encoding] = self._backend.encode_batch([text], add_special_tokens=False)
        return encoding


def _to_segment(encoding: tokenizers.Encoding, start: int) -> EncodedSegment:
    offsets = np.fromiter(chain.from_iterable(encoding.offsets), np.int64).reshape(-1, 2)
    offsets += start
    return EncodedSegment(np.array(encoding.ids, np.int64), offsets)


def _slice_segment(segment: EncodedSegment, start: int, stop: int | None = None) -> EncodedSegment:
    return EncodedSegment(segment.ids[start:stop], segment.offsets[start:stop])
