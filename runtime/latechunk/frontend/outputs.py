"""Assemble section results into the caller's `Embedding` objects."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal, get_args

import numpy as np

from latechunk.core.literals import Dtype
from latechunk.core.requests import SectionResult, Task
from latechunk.core.vectors import convert_vectors, create_empty_vectors
from latechunk.errors import LatechunkError, offset_chunk_index
from latechunk.utils.array_types import Array

OnError = Literal["raise", "yield"]


@dataclass(frozen=True, eq=False)
class Embedding:
    """The vectors of a document, or of one window of it."""

    vectors: Array
    """One row for each chunk."""
    spans: list[tuple[int, int]]
    """Each chunk's start and end in characters: in the raw text, or in `"".join(chunks)`."""
    tokens: int
    """The token count, with the model's prefix and separators. Window overlap counts once."""
    windows: int
    """The number of forward passes."""


Result = Embedding | LatechunkError


class OutputCollector:
    """Yields one result per input, once its last section has arrived."""

    def __init__(self, task: Task, dtype: Dtype, on_error: OnError = "raise") -> None:
        for name, value, literal_type in (("dtype", dtype, Dtype), ("on_error", on_error, OnError)):
            if value not in get_args(literal_type):
                raise LatechunkError(
                    f"{name}={value!r} must be one of {', '.join(get_args(literal_type))}"
                )
        self.task, self._dtype, self._on_error = task, dtype, on_error
        self._input_index = 0
        self._chunk_count = 0
        self._section_results: list[SectionResult] = []
        self._error: LatechunkError | None = None

    def add_result(self, result: SectionResult | LatechunkError, *, last: bool) -> Iterator[Result]:
        """Add the next section's `result`, and yield the outputs that it completes.

        `last` marks the final section of an input.
        """
        if isinstance(result, LatechunkError):
            error = offset_chunk_index(result, self._chunk_count)
            self._error = self._error or add_input_index(error, self.task, self._input_index)
            if self._on_error == "raise":
                raise self._error
        else:
            self._section_results.append(result)
            self._chunk_count += len(result.chunk_lengths)
        if last:
            yield self._error or self._merge_sections()
            self._input_index, self._section_results, self._error = self._input_index + 1, [], None
            self._chunk_count = 0

    def _merge_sections(self) -> Embedding:
        section_results = self._section_results
        _, token_count, window_count = (
            np.concatenate([result.window_stats for result in section_results]).sum(axis=0).tolist()
        )
        vectors = np.concatenate(
            [convert_vectors(result.vectors, self._dtype) for result in section_results]
        )
        spans = _compute_spans(
            np.concatenate([result.chunk_lengths for result in section_results]), 0
        )
        return Embedding(vectors, spans, token_count, window_count)


class WindowCollector(OutputCollector):
    """Yields one result per window of a single document."""

    _position = 0

    def add_result(self, result: SectionResult | LatechunkError, *, last: bool) -> Iterator[Result]:
        if isinstance(result, LatechunkError):
            yield from super().add_result(result, last=last)
            return
        self._chunk_count += len(result.chunk_lengths)
        start_row = 0
        for chunk_count, token_count, window_count in result.window_stats.tolist():
            rows = slice(start_row, start_row + chunk_count)
            spans = _compute_spans(result.chunk_lengths[rows], self._position)
            yield Embedding(
                convert_vectors(result.vectors[rows], self._dtype), spans, token_count, window_count
            )
            start_row, self._position = rows.stop, spans[-1][1]


@dataclass(frozen=True, eq=False)
class PartialEmbedding(Embedding):
    """The embedding of a section that is not its document's last."""


class SectionCollector(OutputCollector):
    """Yields one result per section, with section-relative spans, so that memory is bounded."""

    def add_result(self, result: SectionResult | LatechunkError, *, last: bool) -> Iterator[Result]:
        yield from super().add_result(result, last=last)
        if self._section_results and not self._error:
            yield PartialEmbedding(**vars(self._merge_sections()))
        self._section_results = []


def add_input_index(error: LatechunkError, task: Task, index: int) -> LatechunkError:
    """Return `error` attributed to the `task` input at `index`."""
    indexed_error = LatechunkError(
        f"{'query' if task == 'queries' else 'document'} {index}: {error}"
    )
    indexed_error.input_index, indexed_error.reason = index, str(error)
    return indexed_error


def stack_vectors(queries: list[Embedding], dimensions: int, dtype: Dtype) -> Array:
    """Stack the vectors of `queries`. `dimensions` and `dtype` define an empty result."""
    return np.concatenate(
        [create_empty_vectors(dimensions, dtype), *(query.vectors for query in queries)]
    )


def _compute_spans(chunk_lengths: Array, start: int) -> list[tuple[int, int]]:
    return list(pairwise([start, *(start + np.cumsum(chunk_lengths)).tolist()]))
