import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from latechunk.core.batch import pack_sequences
from latechunk.engines.pytorch import operators as ops
from latechunk.engines.pytorch.batch_metadata import TILE_ROWS, BatchMetadata, StaticShape
from latechunk.engines.pytorch.cuda_graphs import STATIC_SHAPES, find_static_shape
from latechunk.engines.pytorch.kernels.libraries import run_flash_attention_2
from support import create_random_sequence


def test_padding_is_one_more_sequence_and_then_empty_ones():
    inputs = pack_sequences([create_random_sequence(5), create_random_sequence(2)])
    exact, padded = (
        BatchMetadata.from_inputs(inputs, shape) for shape in (None, StaticShape(16, 5))
    )
    assert (exact.cu_seqlens.tolist(), exact.max_seqlen) == ([0, 5, 7], 5)
    assert (padded.cu_seqlens.tolist(), padded.max_seqlen) == ([0, 5, 7, 16, 16, 16], 16)
    assert padded.positions.tolist() == [*range(5), 0, 1, *range(9)]


@given(
    st.lists(st.integers(1, 200), min_size=1, max_size=7)
    | st.lists(st.integers(1, 9), min_size=1, max_size=170)
)
def test_static_batch_takes_any_batch_of_its_shape_and_tiles_cover_each_row_once(lengths):
    inputs = pack_sequences([create_random_sequence(length) for length in lengths])
    shape = find_static_shape(inputs, STATIC_SHAPES)
    batch = BatchMetadata.from_inputs(
        pack_sequences([create_random_sequence(shape.row_count)]), shape
    )
    batch.overwrite_sequences(BatchMetadata.from_inputs(inputs, shape))
    np.testing.assert_array_equal(batch.ids[: sum(lengths)], inputs["input_ids"])
    rows = [
        (row, row - start)
        for first, start, end in batch.tiles.tolist()
        for row in range(first, min(first + TILE_ROWS, end))
    ]
    assert rows == list(enumerate(batch.positions.tolist()))
    assert all(part.start % 4 == 0 for part in batch.slices.values())


def test_flash_attention_2_takes_our_arguments():
    """On the meta device, where torch checks the operator's schema and infers its shapes."""
    batch = BatchMetadata.from_inputs(
        pack_sequences([create_random_sequence(5), create_random_sequence(40)])
    )
    q, k = (torch.empty(45, heads * 256, dtype=torch.bfloat16, device="meta") for heads in (16, 4))
    for sliding_window in (None, 64):
        op = ops.Attention(256, sliding_window)
        assert run_flash_attention_2(op, q, k, k, batch.copy_to(q.device))[0].shape == q.shape
