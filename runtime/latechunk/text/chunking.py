"""Split raw text into chunks that cover it exactly: joined, they give the text back.

`open_fence` is the opening fence of a code block that an earlier section left open.
"""

import re
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from enum import IntEnum
from itertools import accumulate, pairwise

from icu4py.breakers import CharacterBreaker, WordBreaker

from latechunk.text.blocks import find_blocks
from latechunk.text.markdown import normalize_newlines
from latechunk.text.segmentation import find_sentence_starts

# Some text has no sentence punctuation at all (Thai, logs, transcripts).
MAX_SENTENCE_CHARACTERS = 1000
MAX_PARAGRAPH_CHARACTERS = 4000

_CHARACTERS_PER_TOKEN = 6  # above the average, so that one probe usually exceeds a chunk
_MAX_CHARACTERS_PER_TOKEN = 32  # bounds a chunk of text that the tokenizer drops

_CODE_LINE_END = re.compile(r"\n(?:[ \t]*+\n)*+")
_WHITESPACE = re.compile(r"\s+")


class _Strength(IntEnum):
    """The kinds of boundary, from the least to the most preferred."""

    AFTER_HEADING = 0
    CODE_LINE = 1
    SENTENCE = 2
    BLOCK = 3
    PARAGRAPH = 4


def split_sentences(text: str, open_fence: str = "") -> list[str]:
    """Return the sentences of `text`. A heading, a table row or a code block counts as one."""
    boundaries = _find_boundaries(text, open_fence)
    ends = [end for end, strength in boundaries.items() if strength != _Strength.CODE_LINE]
    return _ChunkSplitter(text, boundaries, MAX_SENTENCE_CHARACTERS, len).split_at(ends)


def split_paragraphs(text: str, open_fence: str = "") -> list[str]:
    """Return the paragraphs of `text`. A code block is one, and a heading starts the next."""
    boundaries = _find_boundaries(text, open_fence)
    ends = [end for end, strength in boundaries.items() if strength == _Strength.PARAGRAPH]
    return _ChunkSplitter(text, boundaries, MAX_PARAGRAPH_CHARACTERS, len).split_at(ends)


def split_by_token_count(
    text: str, size: int, count_tokens: Callable[[str], int], open_fence: str = ""
) -> list[str]:
    """Return chunks of at most `size` tokens, each ending at the strongest boundary that fits."""
    return _ChunkSplitter(text, _find_boundaries(text, open_fence), size, count_tokens).split_at([])


def _find_boundaries(text: str, open_fence: str) -> dict[int, _Strength]:
    """Map the offset of each boundary inside `text` to its strength, in ascending order."""
    text = normalize_newlines(text)
    boundaries = {}
    previous_kind = None
    for block in find_blocks(text, open_fence):
        if previous_kind == "heading":
            boundaries[block.start] = _Strength.AFTER_HEADING
        elif previous_kind:
            strength = _Strength.PARAGRAPH if block.starts_paragraph else _Strength.BLOCK
            boundaries[block.start] = strength
        previous_kind = block.kind
        if block.kind == "prose":
            for offset in find_sentence_starts(text[block.start : block.end]):
                boundaries[block.start + offset] = _Strength.SENTENCE
        elif block.kind == "code":
            for match in _CODE_LINE_END.finditer(text, block.start, block.end):
                boundaries[match.end()] = _Strength.CODE_LINE
    return boundaries


class _ChunkSplitter:
    """Splits `text` into chunks for which `measure_size` returns at most `max_size`."""

    def __init__(
        self,
        text: str,
        boundaries: dict[int, _Strength],
        max_size: int,
        measure_size: Callable[[str], int],
    ) -> None:
        self._text, self._max_size, self._measure_size = text, max_size, measure_size
        self._boundaries, self._offsets = boundaries, list(boundaries)

    def split_at(self, offsets: list[int]) -> list[str]:
        """Return the text split at `offsets`, and also wherever `max_size` requires."""
        chunks = []
        for start, stop in pairwise([0, *offsets, len(self._text)]):
            while start < stop:
                end = self._find_chunk_end(start, stop)
                chunks.append(self._text[start:end])
                start = end
        return chunks

    def _is_within_size(self, start: int, end: int) -> bool:
        return self._measure_size(self._text[start:end]) <= self._max_size

    def _find_chunk_end(self, start: int, stop: int) -> int:
        # Bound the search first, so that the work per chunk does not depend on the text's length.
        length = _CHARACTERS_PER_TOKEN * self._max_size
        max_length = max(_MAX_CHARACTERS_PER_TOKEN * self._max_size, 2000)
        while self._is_within_size(start, limit := min(start + length, stop)):
            if limit == stop:
                return stop
            if length >= max_length:
                break
            length *= 2
        for ends in self._iter_candidate_ends(start, limit):
            if ends and self._is_within_size(start, ends[0]):
                index = bisect_right(
                    ends, False, lo=1, key=lambda end: not self._is_within_size(start, end)
                )
                return ends[index - 1]
        return start + 1

    def _iter_candidate_ends(self, start: int, limit: int) -> Iterator[Sequence[int]]:
        """Yield lists of the chunk's possible ends up to `limit`, the most preferred first."""
        text = self._text[start:limit]
        content_start = limit - len(text.lstrip())  # whitespace alone is no chunk, if avoidable
        offsets = self._offsets[
            bisect_right(self._offsets, content_start) : bisect_right(self._offsets, limit)
        ]
        for strength in reversed(_Strength):
            yield [offset for offset in offsets if self._boundaries[offset] == strength]
        gaps = _WHITESPACE.finditer(self._text, content_start, limit)
        yield [gap.start() + gap[0].rfind("\n") + 1 for gap in gaps]
        for breaker in (WordBreaker, CharacterBreaker):
            ends = [start + end for end in accumulate(map(len, breaker(text, "en")))]
            yield [end for end in ends if end > content_start or breaker is CharacterBreaker]
        yield range(start + 1, limit + 1)
