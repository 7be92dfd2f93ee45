"""Combine the outputs of a section's windows into its result."""

from collections.abc import Sequence

import numpy as np

from latechunk.core.batch import ModelOutput
from latechunk.core.requests import SectionResult
from latechunk.core.vectors import Head, apply_head
from latechunk.embedder.preprocessing import TokenizedSection
from latechunk.errors import LatechunkError, format_chunk_index
from latechunk.utils.array_types import Array, IndexArray


def assemble_result(
    section: TokenizedSection, outputs: Sequence[ModelOutput], head: Head, dimensions: int
) -> SectionResult:
    """Return one vector of `dimensions` per chunk of `section`, from the windows' `outputs`.

    An empty chunk gets zeros. A chunk that spans several windows gets the token-weighted mean of
    its pooled values, to which `head` is then applied.
    """
    vectors = np.zeros(
        (len(section.chunk_lengths), dimensions), np.int8 if head == "tanh" else np.float32
    )
    if not outputs:
        rows = [[len(vectors), 0, 0]] if len(vectors) else []
        return SectionResult(
            vectors, section.chunk_lengths, np.array(rows, np.int64).reshape(-1, 3)
        )

    chunk_indices = (
        _concatenate([window.chunk_indices for window in section.windows]) - section.first_chunk
    )
    pooled = _concatenate([output.pooled for output in outputs])
    if not np.isfinite(pooled).all():
        chunk = chunk_indices[~np.isfinite(pooled).all(axis=1)][0]
        raise LatechunkError(f"the model returned NaN or infinity for {format_chunk_index(chunk)}")
    window_vectors = (
        _concatenate([output.vectors for output in outputs]) if head == "tanh" else pooled
    )
    vectors[chunk_indices] = window_vectors[:, :dimensions]

    is_continuation = chunk_indices[1:] == chunk_indices[:-1]
    if len(outputs) > 1 and is_continuation.any():
        weights = np.concatenate([np.diff(window.spans)[:, 0] for window in section.windows])
        for chunk in np.unique(chunk_indices[1:][is_continuation]):
            chunk_rows = slice(*np.searchsorted(chunk_indices, [chunk, chunk + 1]))
            mean = np.average(pooled[chunk_rows, :dimensions], axis=0, weights=weights[chunk_rows])
            vectors[chunk] = apply_head(mean.astype(np.float32), head)
    return SectionResult(vectors, section.chunk_lengths, _compute_window_stats(section))


def _concatenate(arrays: list[Array]) -> Array:
    """Return `arrays` joined, without a copy if there is one, as for every query."""
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)


def _compute_window_stats(section: TokenizedSection) -> IndexArray:
    """Return rows of chunk, token and window counts. Each row completes at least one chunk.

    A window that ends inside a long chunk is therefore merged with the windows after it.
    """
    rows = []
    start_chunk, start_token, window_count = section.first_chunk, section.token_range.start, 0
    for window, next_window in zip(section.windows, [*section.windows[1:], None], strict=True):
        window_count += 1
        if next_window is None:
            end_chunk = section.first_chunk + len(section.chunk_lengths)
            end_token = section.token_range.stop
        else:
            end_chunk, end_token = int(next_window.chunk_indices[0]), window.end_token
        if end_chunk > start_chunk:
            rows.append((end_chunk - start_chunk, end_token - start_token, window_count))
            start_chunk, start_token, window_count = end_chunk, end_token, 0
    return np.array(rows, np.int64)
