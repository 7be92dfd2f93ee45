"""Engine inputs and outputs: token sequences, packed without padding."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from latechunk.utils.array_types import Array, FloatArray, IndexArray

INPUT_IDS = "input_ids"
SEQUENCE_OFFSETS = "sequence_offsets"
CHUNK_SPANS = "chunk_spans"
TOKEN_OFFSETS = "token_offsets"
OUTPUT_NAMES = ("vectors", "pooled")

MAX_CUDA_TOKENS = 65_535
"""The token limit of one forward pass: some CUDA kernels launch one block per token."""

PackedBatch = dict[str, Array]
"""The graph inputs, by name."""


@dataclass(frozen=True)
class TokenSequence:
    """The token ids of one sequence, and a half-open token span per output vector."""

    ids: IndexArray
    spans: IndexArray


class ModelOutput(NamedTuple):
    """The graph's outputs, in the order of `OUTPUT_NAMES`, with one row for each span."""

    vectors: Array
    """The int8 output of the head."""
    pooled: FloatArray
    """The fp32 value before the head quantizes it."""


def pack_sequences(sequences: Sequence[TokenSequence]) -> PackedBatch:
    """Concatenate `sequences` into one batch, without padding."""
    cu_seqlens = list(accumulate((len(sequence.ids) for sequence in sequences), initial=0))
    spans = [sequence.spans + start for sequence, start in zip(sequences, cu_seqlens, strict=False)]
    return {
        INPUT_IDS: np.concatenate([sequence.ids for sequence in sequences]),
        SEQUENCE_OFFSETS: np.array(cu_seqlens, np.int64),
        CHUNK_SPANS: np.concatenate(spans),
    }


def add_token_offsets(inputs: PackedBatch) -> PackedBatch:
    """Return `inputs` with `token_offsets`, for ONNX Runtime's packed attention on CUDA.

    That tensor has the shape [sequence_count, max_seqlen]. It lists the flat index of each token in
    the padded batch, followed by the indices of the padding.
    """
    sequence_lengths = np.diff(inputs[SEQUENCE_OFFSETS])
    is_padding = np.arange(sequence_lengths.max()) >= sequence_lengths[:, None]
    flat_indices = np.argsort(is_padding, axis=None, kind="stable").astype(np.int32)
    return inputs | {TOKEN_OFFSETS: flat_indices.reshape(is_padding.shape)}


def unpack_output(output: ModelOutput, sequences: Sequence[TokenSequence]) -> list[ModelOutput]:
    """Split the batch `output` into one output for each of `sequences`."""
    bounds = pairwise(accumulate((len(sequence.spans) for sequence in sequences), initial=0))
    return [
        ModelOutput(output.vectors[start:end], output.pooled[start:end]) for start, end in bounds
    ]
