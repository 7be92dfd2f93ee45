"""An index's shards. Each holds whole documents, and is replaced by a single rename.

A document is in one shard. Only an interrupted job of an earlier release can have left it in
several, and then the highest number counts. `docs/indexes.md` has the format.
"""

import hashlib
import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Annotated, Any, BinaryIO, Literal, Self

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from latechunk.core.literals import Dtype
from latechunk.core.requests import EmbeddingParams, ModelInfo
from latechunk.core.vectors import create_empty_vectors
from latechunk.corpus.storage.checksums import CHECKSUM_KEY, has_valid_checksum
from latechunk.corpus.storage.entries import (
    DOCUMENTS_KEY,
    DocumentEntry,
    decode_entries,
    decode_version_counts,
)
from latechunk.corpus.storage.metadata import CHUNK_COLUMNS, ColumnTypes
from latechunk.errors import LatechunkError
from latechunk.utils.array_types import IndexArray
from latechunk.utils.serialization import Key, from_stored, to_stored

FORMAT_VERSION = 2
METADATA_FORMAT_VERSION = 3
"""Of a shard with metadata columns. A release that would drop them rejects this version."""

HEADER_KEY = b"latechunk"

_BATCH_ROWS = 1024


@dataclass(frozen=True)
class IndexConfig:
    """The settings that all rows of an index share."""

    fingerprint: Annotated[str, Key("fingerprint")]
    dimensions: Annotated[int, Key("dimensions")]
    dtype: Annotated[Dtype, Key("dtype")]
    window: Annotated[int, Key("window")]
    chunk_size: Annotated[int | Literal["paragraph"] | None, Key("chunk_size")]
    """None selects sentence chunks."""

    @classmethod
    def from_model(cls, info: ModelInfo, params: EmbeddingParams, dtype: Dtype) -> Self:
        size = params.chunk_size or None
        return cls(info.fingerprint, params.dimensions, dtype, params.window, size)


@dataclass(frozen=True)
class Origin:
    """The model or server that produced the vectors, which `search` uses by default."""

    model: Annotated[str | None, Key("model")]
    server: Annotated[str | None, Key("server")]
    server_model: Annotated[str | None, Key("server_model")] = None
    """The model's name on `server`. None is not stored, since earlier releases reject the key."""


class Shard:
    """One version of a shard. Once a job replaces the file, reads raise `FileNotFoundError`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.file_id = get_file_id(path)
        digits = path.stem.removeprefix("part-")
        self.number = int(digits) if digits.isdecimal() else -1
        with self.open() as file:
            header = json.loads(file.schema_arrow.metadata[HEADER_KEY])
            if (version := header["format_version"]) > METADATA_FORMAT_VERSION:
                raise LatechunkError(f"{path} has format version {version}: upgrade latechunk")
            self.config = from_stored(IndexConfig, header["settings"], "settings")
            self.origin = from_stored(Origin, header["origin"], "origin")
            self.model_name: str | None = header.get("model_name")
            self.metadata_columns: ColumnTypes = {
                field.name: field.type
                for field in file.schema_arrow
                if version >= METADATA_FORMAT_VERSION and field.name not in CHUNK_COLUMNS
            }
            self.row_count: int = file.metadata.num_rows
            metadata = file.metadata.metadata
            self.version_counts = decode_version_counts(metadata)
            self._has_checksum = CHECKSUM_KEY in metadata

    @contextmanager
    def open(self) -> Iterator[pq.ParquetFile]:
        with self._open_stream() as stream:
            yield pq.ParquetFile(stream, pre_buffer=False, page_checksum_verification=True)

    def verify_checksum(self) -> None:
        """Raise `LatechunkError` if the file has a CRC-32 that does not match."""
        with self._open_stream() as stream:
            if self._has_checksum and not has_valid_checksum(stream):
                raise ValueError(
                    "its CRC-32 does not match. Restore it, or delete it and embed again."
                )

    def iter_batches(self, *columns: str) -> Iterator[pa.RecordBatch]:
        with self.open() as file:
            for group in range(file.num_row_groups):  # one reader would keep all that it has read
                yield from file.iter_batches(_BATCH_ROWS, [group], list(columns) or None, False)

    def iter_first_rows(self, ends: IndexArray, *columns: str) -> Iterator[pa.RecordBatch]:
        """Yield the first row of each document that has one. `ends` are their last rows plus 1."""
        row_counts = np.diff(ends, prepend=0)
        first_rows, start = (ends - row_counts)[row_counts > 0], 0
        for batch in self.iter_batches(*columns):
            low, high = np.searchsorted(first_rows, [start, start + len(batch)])
            yield batch.take(first_rows[low:high] - start)
            start += len(batch)

    def iter_metadata(self, entries: Sequence[DocumentEntry]) -> Iterator[dict[str, Any]]:
        """Yield the metadata of each of this shard's `entries`. One without rows has none."""
        ends = np.cumsum([entry.row_count for entry in entries], dtype=np.int64)
        batches = self.iter_first_rows(ends, *self.metadata_columns)
        rows = (row for batch in batches for row in batch.to_pylist())
        for entry in entries:
            yield next(rows) if self.metadata_columns and entry.row_count else {}

    def read_entries(self, with_provenance: bool = False) -> list[DocumentEntry]:
        with self.open() as file:
            if DOCUMENTS_KEY in (metadata := file.metadata.metadata):
                index_uri = self.path.parent.resolve().as_uri() if with_provenance else None
                entries = decode_entries(metadata, index_uri)
                if sum(entry.row_count for entry in entries) != self.row_count:
                    raise ValueError("its list of documents does not match its rows")
                return entries
        # Format 1 has no document list. It holds only raw texts, which are their chunks joined.
        batches = (batch.to_pydict().values() for batch in self.iter_batches("document", "text"))
        rows = (row for columns in batches for row in zip(*columns, strict=True))
        texts = (
            (name, [text for _, text in group]) for name, group in groupby(rows, itemgetter(0))
        )
        return [
            DocumentEntry(name, compute_digest("".join(group)), len(group)) for name, group in texts
        ]

    @contextmanager
    def _open_stream(self) -> Iterator[BinaryIO]:
        try:
            with self.path.open("rb") as stream:  # pyarrow takes only UTF-8 paths
                if get_file_id(self.path, os.fstat(stream.fileno())) != self.file_id:
                    raise FileNotFoundError(f"{self.path} was replaced")
                yield stream
        except FileNotFoundError:
            raise
        except (pa.ArrowException, OSError, LookupError, TypeError, ValueError) as error:
            raise LatechunkError(
                f"{self.path} is damaged, or is not an index shard: {error}"
            ) from error


def get_file_id(path: Path, stat_result: os.stat_result | None = None) -> str:
    """Return a name that changes whenever the file at `path` is replaced or modified."""
    stat_result = stat_result or path.stat()
    return f"{path.stem}-{stat_result.st_size}-{stat_result.st_mtime_ns}-{stat_result.st_ino}"


def list_shard_paths(directory: Path) -> list[Path]:
    return sorted(directory.glob("part-*.parquet"))


def get_shard_path(directory: Path, number: int) -> Path:
    return directory / f"part-{number:08}.parquet"


def read_shards(directory: Path) -> list[Shard]:
    """Open the shards in `directory`, oldest first, and check that their configs are equal."""
    shards = sorted(map(Shard, list_shard_paths(directory)), key=lambda shard: shard.number)
    for shard in shards:
        if shard.config != shards[0].config:
            for suspect in (shards[0], shard):
                suspect.verify_checksum()
            raise LatechunkError(
                f"{directory} mixes shards of different models or settings: "
                f"{shards[0].path.name} and {shard.path.name}"
            )
    return shards


def read_stored_window(directory: Path, fingerprint: str) -> int | None:
    """Return the window of the index in `directory`, if it has this `fingerprint`.

    An unreadable directory gives None, because the index writer reports that error.
    """
    with suppress(OSError):
        for shard in map(Shard, list_shard_paths(directory)[:1]):
            if shard.config.fingerprint == fingerprint:
                return shard.config.window
    return None


def validate_vector_space(shard: Shard, fingerprint: str, model_name: str | None) -> None:
    """Raise unless `shard` was embedded by a model with this `fingerprint`."""
    if shard.config.fingerprint != fingerprint:
        with suppress(FileNotFoundError):
            shard.verify_checksum()
        stored_name = shard.model_name or shard.origin.model or shard.origin.server
        raise LatechunkError(
            f"{shard.path.parent} was made with the vector space of "
            f"{stored_name or 'the default model'} (fingerprint {shard.config.fingerprint[:12]}), "
            f"not that of {model_name} ({fingerprint[:12]}). Weights, tokenizer, prefixes and "
            "pooling must all be the same: use the index's model, or embed into a new index."
        )


def validate_index_config(shard: Shard, config: IndexConfig, model_name: str | None) -> None:
    """Raise if any field of `config` differs from that of `shard`."""
    validate_vector_space(shard, config.fingerprint, model_name)
    stored = to_stored(shard.config)
    for name, expected in to_stored(config).items():
        if (actual := stored[name]) != expected:
            raise LatechunkError(
                f"{shard.path.parent} was made with {name} {actual or 'sentence'}, not "
                f"{expected or 'sentence'}"
            )


def compute_digest(content: str | list[str]) -> str:
    """Hash the text of `content` and, for a list of chunks, their boundaries."""
    is_raw_text = isinstance(content, str)
    digest = hashlib.sha256(
        b"text" if is_raw_text else json.dumps(list(map(len, content))).encode()
    )
    for text in [content] if isinstance(content, str) else content:
        for start in range(0, len(text), 2**20):
            digest.update(text[start : start + 2**20].encode(errors="surrogatepass"))
    return digest.hexdigest()[:32]


def create_schema(config: IndexConfig, origin: Origin, model_name: str | None) -> pa.Schema:
    """Return a shard's Arrow schema, with the three arguments in its metadata."""
    template = create_empty_vectors(config.dimensions, config.dtype)
    stored_origin = to_stored(origin)
    if origin.server_model is None:
        del stored_origin["server_model"]
    header = {
        "format_version": FORMAT_VERSION,
        "settings": to_stored(config),
        "origin": stored_origin,
        "model_name": model_name,
    }
    columns = {
        "document": pa.string(),
        "chunk": pa.int32(),
        "start": pa.int64(),
        "end": pa.int64(),
        "text": pa.string(),
        "vector": pa.list_(
            pa.field("element", pa.from_numpy_dtype(template.dtype)), template.shape[1]
        ),
    }
    return pa.schema(columns, metadata={HEADER_KEY: json.dumps(header)})


def extend_schema(schema: pa.Schema, metadata_columns: ColumnTypes) -> pa.Schema:
    """Append `metadata_columns` to the result of `create_schema`."""
    if not metadata_columns:
        return schema
    header = json.loads(schema.metadata[HEADER_KEY]) | {"format_version": METADATA_FORMAT_VERSION}
    return pa.schema([*schema, *metadata_columns.items()], {HEADER_KEY: json.dumps(header)})
