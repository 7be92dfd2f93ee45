import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from latechunk.text.tokenizer import DocumentTokens
from latechunk.text.windows import plan_windows

PREFIX_LENGTH, SUFFIX_LENGTH = 3, 1


def create_document(lengths, separator_length):
    """Return a document in which each token id equals the token's index."""
    ends = PREFIX_LENGTH + np.cumsum(np.array(lengths) + separator_length) - separator_length
    spans = np.stack([ends - lengths, ends], axis=1)
    nonempty_spans = np.where(np.array(lengths)[:, None] > 0, spans, 0)
    return DocumentTokens(
        np.arange(ends[-1] + SUFFIX_LENGTH),
        nonempty_spans,
        PREFIX_LENGTH,
        SUFFIX_LENGTH,
        spans[:, 0],
    )


@given(
    st.lists(st.integers(0, 12) | st.integers(0, 300), min_size=1, max_size=40),
    st.integers(0, 1),
    st.integers(16, 200),
)
def test_windows_pool_each_token_once_with_context_on_both_sides(
    lengths, separator_length, window_size
):
    document = create_document(lengths, separator_length)
    last_token = len(document.ids) - 1
    pooled = [[] for _ in lengths]
    for window in plan_windows(document, range(len(lengths)), window_size):
        assert len(window.ids) <= window_size
        assert window.ids[:PREFIX_LENGTH].tolist() == [0, 1, 2]
        assert window.ids[-1] == last_token
        body = window.ids[PREFIX_LENGTH:-SUFFIX_LENGTH]
        assert (np.diff(body) == 1).all()
        for chunk, (start, end) in zip(window.chunk_indices, window.spans, strict=True):
            span_ids = window.ids[start:end].tolist()
            pooled[chunk] += span_ids
            assert body[0] < span_ids[0] or span_ids[0] == PREFIX_LENGTH
            assert body[-1] > span_ids[-1] or span_ids[-1] == last_token - SUFFIX_LENGTH
    assert pooled == [list(range(start, end)) for start, end in document.spans]


@given(st.lists(st.integers(1, 60), min_size=30, max_size=80), st.integers(0, 1))
def test_windows_end_at_chunk_boundaries(lengths, separator_length):
    document = create_document(lengths, separator_length)
    for window in plan_windows(document, range(len(lengths)), 256):
        assert window.ids[PREFIX_LENGTH] in document.spans[:, 0]
        assert window.ids[-SUFFIX_LENGTH - 1] + 1 in document.spans[:, 1]


def test_window_overlap_adds_less_than_50_percent():
    document = create_document([20] * 2000, 1)
    windows = plan_windows(document, range(2000), 2048)
    assert sum(len(window.ids) for window in windows) < 1.5 * len(document.ids)
