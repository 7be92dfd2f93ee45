"""Change an index so that, at every moment, each document is in it once and whole, or not at all.

A document stays in the shard that first held it. Replacing or deleting it rewrites that shard,
which one rename publishes, and new documents are appended to the last shard in the same way.
"""

import shutil
import sqlite3
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from itertools import chain
from pathlib import Path

import numpy as np
import pyarrow as pa

from latechunk.corpus.storage.catalog import Catalog, CatalogEntry
from latechunk.corpus.storage.embedded_chunks import EmbeddedChunks
from latechunk.corpus.storage.entries import DocumentEntry, Provenance, encode_entries
from latechunk.corpus.storage.locations import Locator
from latechunk.corpus.storage.metadata import (
    CHUNK_COLUMNS,
    PAGE_COLUMN,
    MetadataValue,
    merge_columns,
)
from latechunk.corpus.storage.metadata_store import MetadataStore
from latechunk.corpus.storage.pages import number_pages
from latechunk.corpus.storage.shard import (
    IndexConfig,
    Origin,
    Shard,
    create_schema,
    extend_schema,
    get_file_id,
    get_shard_path,
    list_shard_paths,
    read_shards,
    validate_index_config,
)
from latechunk.corpus.storage.shard_writer import GROUP_BYTES, Spool, write_shard
from latechunk.corpus.storage.vector_cache import VectorCache
from latechunk.errors import LatechunkError
from latechunk.utils.atomic_write import (
    acquire_lock,
    fsync_path,
    get_workspace_path,
    require_local_path,
)

_LOCK_FILE = ".lock"  # empty: Polars rejects a directory with any other file that is not Parquet

# A kill loses a tenth of the time that the job has run, within these bounds.
_MIN_SAVE_INTERVAL, _MAX_SAVE_INTERVAL = 0.2, 30
# Updates that are scattered over many shards are saved less often, to bound the time in copying.
_INTERVAL_PER_COPY_SECOND = 5

_MAX_SHARD_BYTES, _MAX_SHARD_DOCUMENTS = 128 * 2**20, 20_000
# After a save, new documents are appended only to a shard below these sizes.
_APPEND_BYTES, _APPEND_DOCUMENTS = 2 * GROUP_BYTES, 5000
_BYTES_PER_NAME_CHARACTER = 32  # keeps the footer below pyarrow's limit of 100 MB per string


class IndexWriter:
    def __init__(
        self, directory: Path, workspace: Path, catalog: Catalog, spool: Spool, schema: pa.Schema
    ) -> None:
        self.directory, self.catalog, self.locator = directory, catalog, Locator(directory)
        self.metadata = MetadataStore(catalog, self._mark_all_dirty)
        self.has_unsourced_documents = False
        self._workspace, self._spool, self._schema = workspace, spool, schema
        self._dirty_shards: set[str] = set()
        self._tail_number, self._tail_name = 1, get_shard_path(directory, 1).name
        self._tail_bytes = self._tail_documents = 0
        self._document_start: int | None = None
        self._document_rows = 0
        self._start_time = self._save_time = time.monotonic()
        self._copy_seconds = 0.0

    def load_shards(self, shards: list[Shard], origin: Origin) -> None:
        """Fill the catalog, drop the duplicates that an earlier release left, and set `origin`."""
        for shard in shards:
            shard.verify_checksum()
        self.metadata.columns = merge_columns(shard.metadata_columns for shard in shards)
        for shard in shards:
            if shard.metadata_columns != self.metadata.columns:  # a job was killed in between
                self._dirty_shards.add(shard.path.name)
            entries = shard.read_entries(with_provenance=True)
            for entry, values in zip(entries, shard.iter_metadata(entries), strict=True):
                if duplicate := self.catalog.find_by_name(entry.name):
                    self._dirty_shards.add(duplicate.shard)
                self.has_unsourced_documents |= not entry.provenance.source
                metadata = self.metadata.encode_values(values) if values else None
                created = self.locator.create_entry(entry, shard.path.name)
                self.catalog.put_entry(created, metadata=metadata)
            self._tail_number, self._tail_name = max(shard.number, 0), shard.path.name
            self._tail_bytes, self._tail_documents = shard.path.stat().st_size, len(entries)
        self._rotate_tail(_APPEND_BYTES, _APPEND_DOCUMENTS)
        if not shards or shards[-1].origin != origin:
            self._dirty_shards.add(self._tail_name)
        self.save()

    def add_chunks(self, chunks: EmbeddedChunks) -> None:
        """Spool `chunks`. Their document enters the catalog when its last chunks arrive.

        Raises:
            InvalidMetadataError: The document is discarded, and the writer remains usable.
        """
        if self._document_start is None:
            self._document_start, self._document_rows = self._spool.size, 0
        if not chunks.error:
            self._spool.append(self._create_batch(chunks))
            self._document_rows += len(chunks.texts)
        if chunks.is_last:
            spool_range, self._document_start = (self._document_start, self._spool.size), None
            if not chunks.error:
                self._register_document(chunks, spool_range)
        self.save_if_due()

    def update_metadata(self, name: str, updates: Mapping[str, MetadataValue]) -> bool:
        """Apply `updates` to the stored document `name`. Return whether its rows change."""
        metadata = self.metadata.merge_values(name, updates)
        if (
            not metadata
            or not (entry := self.catalog.find_by_name(name))
            or not entry.document.row_count
        ):
            return False
        self._dirty_shards.add(entry.shard)
        self.catalog.put_entry(entry, name, metadata)
        return True

    def set_provenance(self, entry: CatalogEntry, provenance: Provenance) -> None:
        if provenance != entry.document.provenance:
            document = entry.document._replace(provenance=provenance)
            updated = self.locator.create_entry(document, entry.shard, entry.spool_range)
            self._dirty_shards.add(entry.shard)
            self.catalog.put_entry(updated, document.name)

    def delete_document(self, entry: CatalogEntry) -> None:
        self._dirty_shards.add(entry.shard)
        self.catalog.delete_entry(entry.document.name)

    def save_if_due(self) -> None:
        """Save if the save interval has elapsed or the spool is full."""
        now = time.monotonic()
        interval = min(max((now - self._start_time) / 10, _MIN_SAVE_INTERVAL), _MAX_SAVE_INTERVAL)
        if self._spool.size >= _MAX_SHARD_BYTES and self._document_start is None:
            interval = 0
        if now - self._save_time >= max(interval, _INTERVAL_PER_COPY_SECOND * self._copy_seconds):
            self.save()

    def save(self) -> None:
        """Rewrite the shards that differ from the catalog. It can be repeated if interrupted."""
        self._copy_seconds = 0
        for shard_name in sorted(self._dirty_shards):
            self._rewrite_shard(shard_name)
            self.catalog.mark_saved(shard_name)
            self._dirty_shards.remove(shard_name)
        if self._document_start is None and self._spool.size:
            self._spool.clear()
        self._rotate_tail(_APPEND_BYTES, _APPEND_DOCUMENTS)
        self._save_time = time.monotonic()

    def _register_document(self, chunks: EmbeddedChunks, spool_range: tuple[int, int]) -> None:
        provenance = chunks.update.provenance
        previous = self.catalog.find_by_name(chunks.update.previous_name or chunks.name)
        previous_name = previous.document.name if previous else None
        updates = chunks.update.metadata
        if chunks.update.reason == "changed":  # a text without pages may replace a PDF
            updates = {PAGE_COLUMN: MetadataValue(None), **updates}
        metadata = self.metadata.merge_values(previous_name, updates)
        if not previous:
            self._rotate_tail(_MAX_SHARD_BYTES, _MAX_SHARD_DOCUMENTS)
            name_bytes = _BYTES_PER_NAME_CHARACTER * (len(chunks.name) + len(provenance.key))
            self._tail_bytes += max(spool_range[1] - spool_range[0], name_bytes)
            self._tail_bytes += len(metadata or b"")
            self._tail_documents += 1
        shard_name = previous.shard if previous else self._tail_name
        document = DocumentEntry(chunks.name, chunks.digest, self._document_rows, provenance)
        self._dirty_shards.add(shard_name)
        entry = self.locator.create_entry(document, shard_name, spool_range)
        self.catalog.put_entry(entry, previous_name, metadata)

    def _mark_all_dirty(self) -> None:
        """Other tools read the shards as one table only if their schemas are equal."""
        self._dirty_shards.update(path.name for path in list_shard_paths(self.directory))

    def _rotate_tail(self, max_bytes: int, max_documents: int) -> None:
        if self._tail_bytes >= max_bytes or self._tail_documents >= max_documents:
            self._tail_number += 1
            self._tail_name = get_shard_path(self.directory, self._tail_number).name
            self._tail_bytes = self._tail_documents = 0

    def _rewrite_shard(self, shard_name: str) -> None:
        path, entries = self.directory / shard_name, self.catalog.list_shard(shard_name)
        # The last shard stays even when it is empty, because it records the settings and origin.
        if not entries and path.exists() and path != list_shard_paths(self.directory)[-1]:
            path.unlink()
            fsync_path(self.directory)
            return
        saved = {entry.document.name: entry.document for entry in entries if not entry.spool_range}
        shard = Shard(path) if saved else None
        stored = shard.read_entries() if shard else []
        documents = [saved[entry.name] for entry in stored if entry.name in saved]
        documents += [entry.document for entry in entries if entry.spool_range]
        is_kept = np.array([entry.name in saved for entry in stored], bool)
        row_mask = np.repeat(is_kept, np.array([entry.row_count for entry in stored], int))
        spool_ranges = (entry.spool_range for entry in entries if entry.spool_range)
        batches: Iterator[pa.RecordBatch] = chain(
            self._copy_rows(shard, row_mask) if shard else (),
            chain.from_iterable(
                self._spool.iter_batches(*spool_range) for spool_range in spool_ranges
            ),
        )
        metadata = encode_entries(documents, self.directory.as_uri())
        schema = extend_schema(self._schema, self.metadata.columns)
        if self.metadata.columns:
            batches = self.metadata.append_columns(batches, schema)
        if PAGE_COLUMN in self.metadata.columns:
            batches = number_pages(batches)
        write_shard(path, self._workspace / "shard", schema, batches, metadata)

    def _copy_rows(self, shard: Shard, row_mask: np.ndarray) -> Iterator[pa.RecordBatch]:
        start_time, start = time.monotonic(), 0
        for batch in shard.iter_batches(*CHUNK_COLUMNS):
            rows = batch.filter(row_mask[start : start + len(batch)])
            yield pa.record_batch(rows.columns, schema=self._schema)
            start += len(batch)
        self._copy_seconds += time.monotonic() - start_time

    def _create_batch(self, chunks: EmbeddedChunks) -> pa.RecordBatch:
        count, first_chunk = len(chunks.texts), self._document_rows
        columns = [
            [chunks.name] * count,
            np.arange(first_chunk, first_chunk + count, dtype=np.int32),
            chunks.boundaries[:-1],
            chunks.boundaries[1:],
            chunks.texts,
            pa.FixedSizeListArray.from_arrays(chunks.vectors.ravel(), type=self._schema.types[-1]),
        ]
        return pa.record_batch(columns, schema=self._schema)


@contextmanager
def open_index_writer(
    index: Path, config: IndexConfig, origin: Origin, model_name: str | None
) -> Iterator[IndexWriter]:
    """Lock the directory `index`, and save the completed documents however the block exits.

    `config` must equal that of an existing index. `origin` and `model_name` are recorded in it.
    """
    require_local_path(index)
    directory = index.resolve()
    workspace = get_workspace_path(directory)
    try:
        _require_index_or_empty(directory)
        directory.mkdir(parents=True, exist_ok=True)
        with acquire_lock(directory / _LOCK_FILE, index), ExitStack() as stack:
            shards = read_shards(index)
            for shard in shards[-1:]:
                validate_index_config(shard, config, model_name)
            shutil.rmtree(workspace, ignore_errors=True)
            workspace.mkdir(0o700)
            stack.callback(shutil.rmtree, workspace, ignore_errors=True)
            stack.callback(_prune_search_cache, directory)
            schema = create_schema(config, origin, model_name)
            catalog = stack.enter_context(closing(Catalog(workspace / "catalog")))
            spool = stack.enter_context(closing(Spool(workspace / "spool", schema)))
            writer = IndexWriter(directory, workspace, catalog, spool, schema)
            writer.load_shards(shards, origin)
            try:
                yield writer
            except sqlite3.Error:
                raise  # without a journal the catalog may now be wrong, so nothing is saved from it
            except BaseException:
                writer.save()
                raise
            writer.save()
    except (OSError, sqlite3.Error) as error:
        if isinstance(error, BrokenPipeError):
            raise
        raise LatechunkError(
            f"could not write {index}: {error}. Rerun the command to resume from the last save."
        ) from error


def _prune_search_cache(directory: Path) -> None:
    """Remove the cached names and vectors of replaced and deleted documents."""
    with suppress(OSError):
        VectorCache(directory).prune(map(get_file_id, list_shard_paths(directory)))


def _require_index_or_empty(directory: Path) -> None:
    if directory.is_file():
        raise LatechunkError(f"{directory} is a file, but an index must be a directory")
    if not list_shard_paths(directory) and (other := next(directory.glob("[!.]*"), None)):
        raise LatechunkError(
            f"{directory} is not an index and contains {other.name}: choose another directory"
        )
