"""A packed batch's index arrays, in one int32 buffer that reaches the device in one copy."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from latechunk.core.batch import CHUNK_SPANS, INPUT_IDS, SEQUENCE_OFFSETS, PackedBatch
from latechunk.utils.array_types import Array

TILE_ROWS = 64

_ALIGNMENT = 4  # elements: Triton compiles again for a pointer that is not aligned to 16 bytes


class StaticShape(NamedTuple):
    """The shape of a CUDA graph's input. Padding is one more sequence, then empty ones."""

    row_count: int
    sequence_count: int


@dataclass(frozen=True)
class BatchMetadata:
    buffer: Tensor
    slices: dict[str, slice]
    """Where each array is in `buffer`. A static shape fixes all but the chunks', which are last."""
    host_cu_seqlens: Tensor
    max_seqlen: int
    static_shape: StaticShape | None

    @classmethod
    def from_inputs(cls, inputs: PackedBatch, static_shape: StaticShape | None = None) -> Self:
        ids, cu_seqlens = inputs[INPUT_IDS], inputs[SEQUENCE_OFFSETS]
        if static_shape:
            ids = _pad_array(ids, static_shape.row_count, 0)
            cu_seqlens = _pad_array(cu_seqlens, static_shape.sequence_count + 1, len(ids))
        lengths = np.diff(cu_seqlens)
        tiles = _compute_tiles(cu_seqlens[:-1], lengths)
        if static_shape:
            tiles = _pad_array(tiles, 3 * (len(ids) // TILE_ROWS + len(lengths)), 0)
        chunk_first, chunk_end = inputs[CHUNK_SPANS].T
        chunk_lengths = chunk_end - chunk_first
        arrays = {
            "ids": ids,
            "positions": _enumerate_runs(lengths),
            "cu_seqlens": cu_seqlens,
            "tiles": tiles,
            "chunk_rows": _enumerate_runs(chunk_lengths) + np.repeat(chunk_first, chunk_lengths),
            "chunk_starts": np.cumsum(chunk_lengths) - chunk_lengths,
        }
        slices, size = {}, 0
        for name, array in arrays.items():
            slices[name] = slice(size, size + len(array))
            size += len(array) + -len(array) % _ALIGNMENT
        buffer = np.zeros(size, np.int32)
        for name, array in arrays.items():
            buffer[slices[name]] = array
        max_seqlen = len(ids) if static_shape else int(lengths.max())
        host_cu_seqlens = torch.from_numpy(buffer[slices["cu_seqlens"]])
        return cls(torch.from_numpy(buffer), slices, host_cu_seqlens, max_seqlen, static_shape)

    @cached_property
    def ids(self) -> Tensor:
        return self._get_array("ids")

    @cached_property
    def positions(self) -> Tensor:
        return self._get_array("positions")

    @cached_property
    def cu_seqlens(self) -> Tensor:
        return self._get_array("cu_seqlens")

    @cached_property
    def tiles(self) -> Tensor:
        """For each `TILE_ROWS` rows of a sequence: the first, and the sequence's start and end."""
        return self._get_array("tiles").view(-1, 3)

    @property
    def row_count(self) -> int:
        return int(self.slices["ids"].stop)

    def copy_to(self, device: torch.device) -> Self:
        return replace(self, buffer=self.buffer.to(device))

    def overwrite_sequences(self, source: Self) -> None:
        """Take the tokens and boundaries of `source`, which has the same static shape."""
        size = self.slices["chunk_rows"].start
        self.buffer[:size].copy_(source.buffer[:size])

    def pool_chunks(self, hidden_states: Tensor) -> Tensor:
        """Return the mean of each chunk's rows. Adjacent chunks can share a token."""
        rows, starts = self._get_array("chunk_rows"), self._get_array("chunk_starts")
        return torch.nn.functional.embedding_bag(rows, hidden_states, starts, mode="mean")

    def _get_array(self, name: str) -> Tensor:
        return self.buffer[self.slices[name]]


def create_probe_inputs(lengths: list[int], vocab_size: int) -> PackedBatch:
    """Return a seeded batch of random tokens, with one chunk for each sequence."""
    cu_seqlens = np.cumsum([0, *lengths])
    return {
        INPUT_IDS: np.random.default_rng(0).integers(0, vocab_size, cu_seqlens[-1]),
        SEQUENCE_OFFSETS: cu_seqlens,
        CHUNK_SPANS: np.stack([cu_seqlens[:-1], cu_seqlens[1:]], 1),
    }


def _pad_array(array: Array, size: int, value: int) -> Array:
    return np.concatenate([array, np.full(size - len(array), value)])


def _enumerate_runs(lengths: Array) -> Array:
    """Return the concatenation of `range(length)` for each length."""
    indices: Array = np.arange(lengths.sum()) - np.repeat(np.cumsum(lengths) - lengths, lengths)
    return indices


def _compute_tiles(starts: Array, lengths: Array) -> Array:
    counts = -(-lengths // TILE_ROWS)
    starts, ends = np.repeat(starts, counts), np.repeat(starts + lengths, counts)
    return np.stack([starts + TILE_ROWS * _enumerate_runs(counts), starts, ends], 1).ravel()
