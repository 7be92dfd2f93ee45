"""The classes of batch for which kernels are selected, and the probe batch that stands for each."""

from typing import NamedTuple

from latechunk.engines.pytorch.batch_metadata import BatchMetadata, StaticShape

MAX_GRAPH_ROWS = 1536
"""Larger batches take longer to run than to launch."""

_MAX_PACKED_SEQLEN = 512


class SizeClass(NamedTuple):
    name: str
    row_count: int
    probe_lengths: tuple[int, ...]
    """Ragged, so that a kernel's check covers its masks."""
    static_shape: StaticShape | None = None
    """Set where batches replay CUDA graphs, so that checks cover padding and empty sequences."""


SMALL_CLASSES = [
    SizeClass(f"{rows} rows", rows, (1, rows // 4 + 1, rows - rows // 4 - 3), StaticShape(rows, 6))
    for rows in (16, 32, 64, 128, 256, 512, MAX_GRAPH_ROWS)
]
PACKED = SizeClass("short sequences", 4096, (1, 70, 512, 129, *(282,) * 12))
LONG = SizeClass("long sequences", 4096, (1, 70, 4024))
SIZE_CLASSES = [*SMALL_CLASSES, PACKED, LONG]

INTERPRETED = SizeClass("interpreter", 128, (1, 66, 3))


def classify_batch(batch: BatchMetadata) -> SizeClass:
    for size_class in SMALL_CLASSES:
        if batch.row_count <= size_class.row_count:
            return size_class
    return PACKED if batch.max_seqlen <= _MAX_PACKED_SEQLEN else LONG
