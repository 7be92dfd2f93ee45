"""Cover a document's chunks with windows, so that no text is truncated."""

from dataclasses import dataclass

import numpy as np

from latechunk.core.batch import TokenSequence
from latechunk.errors import LatechunkError
from latechunk.text.tokenizer import DocumentTokens
from latechunk.utils.array_types import IndexArray

_CONTEXT_DIVISOR = 8  # each side has an eighth of the window as context
_MIN_CAPACITY = 3  # one token to pool, and one of context on each side


@dataclass(frozen=True)
class Window(TokenSequence):
    chunk_indices: IndexArray
    """The chunk of each span. A chunk that exceeds the window has spans in several windows."""
    end_token: int
    """The end of this window's last span, as a token index in the document."""


def plan_windows(document: DocumentTokens, target_chunks: range, window_size: int) -> list[Window]:
    """Return windows of at most `window_size` tokens for the `target_chunks` of `document`.

    The other chunks are context. Empty chunks get no span, so there is no window if all are empty.
    """
    chunk_indices = np.arange(target_chunks.start, target_chunks.stop)
    chunk_indices = chunk_indices[document.spans[chunk_indices, 1] > 0]
    spans = document.spans[chunk_indices]
    if not len(chunk_indices):
        return []
    if len(document.ids) <= window_size:
        return [Window(document.ids, spans, chunk_indices, int(spans[-1, 1]))]

    first_token, last_token = document.prefix_length, len(document.ids) - document.suffix_length
    capacity = window_size - document.prefix_length - document.suffix_length
    if capacity < _MIN_CAPACITY:
        raise LatechunkError(
            f"window={window_size} is too small: with its prefix and special tokens, the model "
            f"requires at least {window_size - capacity + _MIN_CAPACITY} tokens"
        )
    context_length = max(capacity // _CONTEXT_DIVISOR, 1)
    # Every window repeats the prefix and the special tokens, so exclude them from the spans.
    spans = spans.clip(first_token, last_token)
    boundaries = document.spans[document.spans[:, 1] > 0].clip(first_token, last_token)
    spans, chunk_indices = _split_long_spans(spans, chunk_indices, capacity - 2 * context_length)
    max_context = (capacity - (spans[:, 1] - spans[:, 0])) // 2
    ends = np.maximum.accumulate(
        _extend_with_context(spans[:, 1], boundaries[:, 1], last_token, context_length, max_context)
    )
    starts = -_extend_with_context(
        -spans[:, 0], -boundaries[::-1, 0], -first_token, context_length, max_context
    )

    windows, first_span = [], 0
    while first_span < len(spans):
        start = starts[first_span]
        stop_span = int(np.searchsorted(ends, start + capacity, "right"))
        body = document.ids[start : ends[stop_span - 1]]
        ids = np.concatenate([document.ids[:first_token], body, document.ids[last_token:]])
        window_spans = spans[first_span:stop_span]
        windows.append(
            Window(
                ids,
                window_spans - start + first_token,
                chunk_indices[first_span:stop_span],
                int(window_spans[-1, 1]),
            )
        )
        first_span = stop_span
    return windows


def _extend_with_context(
    ends: IndexArray,
    boundaries: IndexArray,
    last_token: int,
    context_length: int,
    max_context: IndexArray,
) -> IndexArray:
    """Return where a window must end for each span end in `ends`. Negated inputs give starts.

    The window extends over whole chunks, which end at `boundaries`, until it has `context_length`
    tokens of context, and at most `max_context`. A context chunk is truncated only if no whole
    chunk fits. `last_token` is the end of the text.
    """
    boundaries = np.append(boundaries, last_token)
    sufficient_index = np.searchsorted(boundaries, ends + context_length).clip(
        max=len(boundaries) - 1
    )
    fitting_index = np.searchsorted(boundaries, ends + max_context, "right") - 1
    aligned_ends = boundaries[np.minimum(sufficient_index, fitting_index)]
    return np.where(
        (fitting_index >= 0) & (aligned_ends > ends),
        aligned_ends,
        np.minimum(ends + context_length, last_token),
    )


def _split_long_spans(
    spans: IndexArray, chunk_indices: IndexArray, max_length: int
) -> tuple[IndexArray, IndexArray]:
    """Split each of `spans` that exceeds `max_length` tokens into slices of equal length."""
    lengths = spans[:, 1] - spans[:, 0]
    slice_counts = -(-lengths // max_length)
    span_index = np.repeat(np.arange(len(spans)), slice_counts)
    slice_index = np.arange(len(span_index)) - (np.cumsum(slice_counts) - slice_counts)[span_index]
    relative_spans = (
        np.stack([slice_index, slice_index + 1], 1)
        * lengths[span_index, None]
        // slice_counts[span_index, None]
    )
    return spans[span_index, :1] + relative_spans, chunk_indices[span_index]
