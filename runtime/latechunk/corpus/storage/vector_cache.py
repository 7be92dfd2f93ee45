"""A shard's vectors as one contiguous matrix, and their cosines with a query.

Decoding Parquet is a hundred times slower than scoring, so a large shard is decoded once into the
user's cache directory, and memory-mapped from there.
"""

import hashlib
import os
import shutil
import sys
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Self

import numkong
import numpy as np
import pyarrow as pa
from platformdirs import user_cache_path

from latechunk.core.vectors import create_empty_vectors
from latechunk.corpus.storage.shard import Shard
from latechunk.utils.array_types import Array, FloatArray, IndexArray
from latechunk.utils.atomic_write import fsync_path

_MIN_CACHED_BYTES = 2**20
_CACHE_SUFFIX = ".v2"  # change it with the layout or meaning of a cache file
_BLOCK_ROWS = 2048
_FINE_STEPS = 254


@dataclass(frozen=True)
class ShardVectors:
    names: pa.Array
    """The name of each document."""
    ends: IndexArray
    """The index after each document's last row."""
    norms: FloatArray
    vectors: Array

    @classmethod
    def from_shard(cls, shard: Shard, cache: "VectorCache") -> Self:
        columns = [column[0].values for column in cache.load_shard(shard).columns]
        ends, norms, vectors = (column.to_numpy() for column in columns[1:])
        return cls(columns[0], ends, norms, vectors.reshape(len(norms), -1 if len(norms) else 0))

    def compute_cosines(self, query: FloatArray) -> FloatArray:
        """Return each row's cosine with the unit vector `query`. Binary rows count as 1 and -1."""
        if self.vectors.dtype == np.float32:
            return (self.vectors @ query) / self.norms if len(self.norms) else self.norms
        # Two int8 digits represent the query with a cosine error below 1e-6.
        step = max(float(np.abs(query).max()), 1e-30) / 127
        coarse = np.rint(query / step)
        digits = np.stack([coarse, np.rint((query / step - coarse) * _FINE_STEPS)]).astype(np.int8)
        is_binary = self.vectors.dtype == np.uint8
        products = np.empty(len(self.norms), np.float32)
        for start in range(0, len(products), _BLOCK_ROWS):
            block = self.vectors[start : start + _BLOCK_ROWS]
            if is_binary:
                block = np.unpackbits(block, axis=1, count=len(query)).view(np.int8)
            sums = np.asarray(numkong.cdist(block, digits, "dot"))
            products[start : start + _BLOCK_ROWS] = step * (sums[:, 0] + sums[:, 1] / _FINE_STEPS)
        return (2 * products - query.sum() if is_binary else products) / self.norms


class VectorCache:
    """The decoded shards of one index, in the user's cache directory."""

    def __init__(self, index: Path) -> None:
        self._index = index.resolve()
        name = hashlib.sha256(os.fsencode(self._index)).hexdigest()[:32]
        self._directory = user_cache_path("latechunk") / "vectors" / name

    def load_shard(self, shard: Shard) -> pa.RecordBatch:
        """Return the decoded `shard`, and cache it if it is large."""
        path = self._directory / (shard.file_id + _CACHE_SUFFIX)
        if (cached := _map_cache_file(path)) is not None:
            return cached
        decoded = _decode_shard(shard)
        if decoded.nbytes >= _MIN_CACHED_BYTES:
            with suppress(OSError):  # a full or read-only cache costs only time
                self._write_cache_file(decoded, path)
        return decoded if (cached := _map_cache_file(path)) is None else cached

    def prune(self, file_ids: Iterable[str]) -> None:
        """Delete this index's cache files other than `file_ids`, and those of deleted indexes."""
        kept = {"index", *(file_id + _CACHE_SUFFIX for file_id in file_ids)}
        with suppress(OSError):
            for directory in self._directory.parent.iterdir():
                if (directory / "index").is_symlink() and not (directory / "index").exists():
                    shutil.rmtree(directory)
            for path in self._directory.iterdir():
                if path.name not in kept:
                    path.unlink()

    def _write_cache_file(self, decoded: pa.RecordBatch, path: Path) -> None:
        self._directory.mkdir(0o700, parents=True, exist_ok=True)
        with suppress(FileExistsError):
            (self._directory / "index").symlink_to(self._index)
        with NamedTemporaryFile(dir=self._directory) as file:
            with pa.ipc.new_stream(file.name, decoded.schema) as writer:
                writer.write_batch(decoded)
            file.seek(0, os.SEEK_END)
            complement = -_sum_words(pa.memory_map(file.name).read_buffer()) % 2**64
            file.write(complement.to_bytes(8, sys.byteorder))
            file.flush()
            fsync_path(Path(file.name))
            path.unlink(missing_ok=True)
            path.hardlink_to(file.name)


def _map_cache_file(path: Path) -> pa.RecordBatch | None:
    """Memory-map `path`. Return None if it is missing, or its 64-bit words do not sum to zero."""
    with suppress(OSError, ValueError, pa.ArrowException):
        content = pa.memory_map(str(path)).read_buffer()
        if _sum_words(content) == 0:
            return pa.ipc.open_stream(content).read_next_batch()
    return None


def _sum_words(content: pa.Buffer) -> int:
    """Compute a checksum at memory bandwidth, because every `latechunk search` verifies it."""
    return int(np.frombuffer(content, np.uint64).sum())


def _decode_shard(shard: Shard) -> pa.RecordBatch:
    """Return one row whose list columns are the fields of a `ShardVectors`."""
    shard.verify_checksum()
    template = create_empty_vectors(shard.config.dimensions, shard.config.dtype)
    vectors = np.empty((shard.row_count, template.shape[1]), template.dtype)
    norms = np.full(shard.row_count, shard.config.dimensions**0.5, np.float32)
    start = 0
    for batch in shard.iter_batches("vector"):
        rows = slice(start, start + len(batch))
        vectors[rows] = batch["vector"].flatten().to_numpy().reshape(len(batch), -1)
        if shard.config.dtype == "binary":  # an empty chunk has no bit set, and scores 0
            norms[rows][~vectors[rows].any(axis=1)] = np.inf
        else:
            floats = vectors[rows].astype(np.float32)
            norms[rows] = np.sqrt(np.einsum("rd,rd->r", floats, floats)).clip(1e-12)
        start = rows.stop
    documents = shard.read_entries()
    fields = {
        "names": pa.array([document.name for document in documents], pa.large_string()),
        "ends": pa.array(np.cumsum([document.row_count for document in documents], dtype=np.int64)),
        "norms": pa.array(norms),
        "vectors": pa.array(vectors.ravel()),
    }
    return pa.record_batch(
        {name: pa.LargeListArray.from_arrays([0, len(v)], v) for name, v in fields.items()}
    )
