"""Rebuild documents from an index's own chunks, to embed them again without their files."""

import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import Self

import pyarrow as pa
import pyarrow.parquet as pq

from latechunk.corpus.embedding import PendingRecord
from latechunk.corpus.readers.records import Record
from latechunk.corpus.storage.embedded_chunks import DocumentUpdate
from latechunk.corpus.storage.entries import DocumentEntry, Provenance, RuleVersions
from latechunk.corpus.storage.index_writer import IndexWriter
from latechunk.corpus.storage.metadata import MetadataValue
from latechunk.corpus.storage.shard import HEADER_KEY, Shard, compute_digest, list_shard_paths
from latechunk.errors import LatechunkError
from latechunk.io.sources import create_local_source, get_local_path


class InputIndex:
    """An index that is the input of a job. It is only read, and is not locked."""

    def __init__(self, directory: Path) -> None:
        self.directory, self.source = directory, create_local_source(directory)
        self.size = sum(path.stat().st_size for path in list_shard_paths(directory))

    @classmethod
    def find_in_paths(cls, paths: Sequence[str]) -> Self | None:
        """Return the index that `paths` names, if any. Raise if there are other paths too."""
        for path in paths:
            if _is_index(directory := get_local_path(path) or Path(path)):
                if len(paths) > 1:
                    raise LatechunkError(
                        f"{path} is an index, which must be the only input path: run `embed` "
                        "again for the others"
                    )
                return cls(directory)
        return None

    def iter_records(self) -> Iterator[tuple[Record, Provenance] | LatechunkError]:
        """Yield each document, and an error for each shard that cannot be read."""
        # An interrupted job of an earlier release can have left a document in two shards.
        with closing(sqlite3.connect("")) as database:
            database.execute("CREATE TABLE latest (name TEXT PRIMARY KEY, shard INT)")
            for path in list_shard_paths(self.directory):
                with suppress(LatechunkError, OSError):  # the second pass reports it
                    shard = Shard(path)
                    rows = ((entry.name, shard.number) for entry in shard.read_entries())
                    database.executemany("INSERT OR REPLACE INTO latest VALUES (?, ?)", rows)
            if not (paths := list_shard_paths(self.directory)):
                yield LatechunkError(f"{self.directory} no longer contains an index")
            query = "SELECT 1 FROM latest WHERE name = ? AND shard > ?"
            for path in paths:
                try:
                    shard = Shard(path)
                    shard.verify_checksum()
                    for record, provenance in _iter_copies(shard):
                        if not database.execute(query, [record.name, shard.number]).fetchone():
                            yield record, provenance
                except OSError as error:
                    yield LatechunkError(f"could not read {path}: {error}. Rerun the command.")
                except LatechunkError as error:
                    yield error


def read_stale_records(writer: IndexWriter, current: RuleVersions) -> Iterator[PendingRecord]:
    """Yield each stale document. Shards may be rewritten meanwhile: an open file keeps its rows."""
    writer.save()
    for shard_name in sorted({entry.shard for entry in writer.catalog.iter_stale(current)}):
        shard = Shard(writer.directory / shard_name)
        for record in _iter_shard_records(shard, shard.read_entries()):
            stored = writer.catalog.find_by_name(record.name)
            if not stored or not stored.document.provenance.versions.is_stale(current):
                continue
            provenance = stored.document.provenance
            updated = provenance._replace(versions=current.apply_to(record.content))
            if provenance.versions.apply_to(record.content).is_stale(current):
                yield record, DocumentUpdate("stale", updated, record.name)
            else:
                writer.set_provenance(stored, updated)


def _iter_copies(shard: Shard) -> Iterator[tuple[Record, Provenance]]:
    """Yield the documents of `shard` with their metadata. Their byte counts sum to its size."""
    entries, types = shard.read_entries(with_provenance=True), shard.metadata_columns
    row_bytes = shard.path.stat().st_size / max(shard.row_count, 1)
    records = _iter_shard_records(shard, entries)
    for entry, record, values in zip(entries, records, shard.iter_metadata(entries), strict=True):
        metadata = {name: MetadataValue(value, types[name]) for name, value in values.items()}
        byte_count = int(row_bytes * entry.row_count)
        yield replace(record, byte_count=byte_count, metadata=metadata), entry.provenance


def _iter_shard_records(shard: Shard, entries: list[DocumentEntry]) -> Iterator[Record]:
    column = (text for batch in shard.iter_batches("text") for text in batch["text"].to_pylist())
    texts = chain(list(islice(column, 1)), column)  # opens the file before the first yield
    for entry in entries:
        chunks = list(islice(texts, entry.row_count))
        text = "".join(chunks)
        content = text if compute_digest(text) == entry.digest else chunks
        location = f"{shard.path.parent}, document {entry.name!r}"
        yield Record(entry.name, content, entry.digest, location, 0)


def _is_index(directory: Path) -> bool:
    """Spark gives its files the same names, so the first readable footer decides."""
    with suppress(OSError):
        for path in list_shard_paths(directory):
            with suppress(OSError, pa.ArrowException), path.open("rb") as stream:
                return HEADER_KEY in (pq.read_schema(stream).metadata or {})
    return False
