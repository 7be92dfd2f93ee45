"""Write a shard, and spool the rows that are not in one yet."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from latechunk.corpus.storage.checksums import CHECKSUM_KEY, CHECKSUM_PLACEHOLDER, write_checksum
from latechunk.corpus.storage.metadata import CHUNK_COLUMNS
from latechunk.utils.atomic_write import fsync_path

GROUP_BYTES = 4 * 2**20

_GROUP_BATCHES = 1024
_LENGTH_BYTES = 8


class Spool:
    """A file of record batches that are in no shard yet."""

    def __init__(self, path: Path, schema: pa.Schema) -> None:
        self._descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        self._schema = schema
        self.size = 0

    def append(self, batch: pa.RecordBatch) -> None:
        message = batch.serialize()
        remaining = memoryview(len(message).to_bytes(_LENGTH_BYTES) + message.to_pybytes())
        while remaining:
            written = os.pwrite(self._descriptor, remaining, self.size)
            self.size += written
            remaining = remaining[written:]

    def iter_batches(self, start: int, end: int) -> Iterator[pa.RecordBatch]:
        """Yield the batches between `start` and `end`, which are earlier values of `size`."""
        while start < end:
            length = int.from_bytes(os.pread(self._descriptor, _LENGTH_BYTES, start))
            message = os.pread(self._descriptor, length, start + _LENGTH_BYTES)
            yield pa.ipc.read_record_batch(message, self._schema)
            start += _LENGTH_BYTES + length

    def clear(self) -> None:
        self.size = 0
        os.ftruncate(self._descriptor, 0)

    def close(self) -> None:
        os.close(self._descriptor)


def write_shard(
    destination: Path,
    temporary_path: Path,
    schema: pa.Schema,
    batches: Iterable[pa.RecordBatch],
    metadata: Mapping[bytes, str],
) -> None:
    """Write `temporary_path`, and rename it to `destination` once it is durable."""
    # Parquet has no 8-bit values. With a dictionary they take one byte, and without it four.
    is_narrow = schema.field("vector").type.value_type.bit_width == 8
    metadata_names = [name for name in schema.names if name not in CHUNK_COLUMNS]
    with temporary_path.open("wb") as file:
        writer = pq.ParquetWriter(
            file,
            schema,
            use_dictionary=["document", *["vector.list.element"] * is_narrow, *metadata_names],
            write_statistics=["document", *metadata_names],
            write_page_checksum=True,
        )
        try:
            for group in _iter_row_groups(batches):
                writer.write_batch(group)
            writer.add_key_value_metadata({**metadata, CHECKSUM_KEY: CHECKSUM_PLACEHOLDER})
        except BaseException:
            with suppress(OSError):  # the disk may be full
                writer.close()
            raise
        writer.close()
    write_checksum(temporary_path)
    fsync_path(temporary_path)
    temporary_path.rename(destination)
    fsync_path(destination.parent)


def _iter_row_groups(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    group, byte_count = [], 0
    for batch in filter(len, batches):
        group.append(batch)
        byte_count += batch.nbytes
        if byte_count >= GROUP_BYTES or len(group) >= _GROUP_BATCHES:
            yield pa.concat_batches(group)
            group, byte_count = [], 0
    if group:
        yield pa.concat_batches(group)
