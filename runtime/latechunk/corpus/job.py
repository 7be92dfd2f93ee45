"""Embed the new, changed and stale documents of an input listing into an index."""

import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import chain
from typing import Never

from tqdm import tqdm

from latechunk.corpus.embedding import PendingRecord
from latechunk.corpus.identity import IdentityResolver, Resolution, UpdatePolicy
from latechunk.corpus.migration import MigrationResolver
from latechunk.corpus.polling import poll_items
from latechunk.corpus.readers.records import Record, read_records
from latechunk.corpus.readers.table_rows import BlankInputError, ReaderConfig
from latechunk.corpus.storage.catalog import CatalogEntry
from latechunk.corpus.storage.embedded_chunks import EmbeddedChunks
from latechunk.corpus.storage.entries import RuleVersions
from latechunk.corpus.storage.index_writer import IndexWriter
from latechunk.corpus.storage.metadata import drop_page_column, find_column
from latechunk.corpus.storage.metadata_store import InvalidMetadataError
from latechunk.corpus.stored_records import InputIndex, read_stale_records
from latechunk.corpus.summary import JobSummary, NameSample
from latechunk.errors import LatechunkError
from latechunk.io.files import InputFile, InputListing
from latechunk.io.sources import is_deleted_file
from latechunk.utils.progress import track_progress

EmbedFunction = Callable[[Iterator[PendingRecord]], Iterator[EmbeddedChunks]]

_BAR_FORMAT = "{l_bar}{bar}| {elapsed}, {remaining} left{postfix}"
_UNKNOWN_TOTAL_BAR_FORMAT = "{desc}: {elapsed}{postfix}"

_POLL_SECONDS = 0.1
_MAX_INPUT_WAIT_SECONDS = 0.5


class EmbeddingJob:
    """One run of `latechunk embed`.

    Args:
        versions: The rule versions of the embedding model.
        report: Receives a message for each skipped record, and one about stale documents.
        input_index: An index to read in place of the files of `listing`.
    """

    def __init__(
        self,
        writer: IndexWriter,
        listing: InputListing,
        reader_config: ReaderConfig,
        policy: UpdatePolicy,
        versions: RuleVersions,
        report: Callable[[str], None],
        input_index: InputIndex | None = None,
    ) -> None:
        self._writer, self._files, self._reader_config = writer, listing.files, reader_config
        self._policy, self._versions, self._report = policy, versions, report
        self._resolver = IdentityResolver(writer, listing, policy, versions)
        self._input_index = input_index
        self._is_missing: Callable[[CatalogEntry], bool] = self._resolver.is_missing
        self._summary = JobSummary()
        self._start_time = time.perf_counter()
        self._input_wait_seconds = 0.0

    def run(self, embed: EmbedFunction, is_streaming: bool = True) -> JobSummary:
        """Embed the pending records with `embed`, and return the summary.

        Set `is_streaming` if `embed` is cheap to call again whenever the input stalls.
        """
        self._report_stale_documents()
        total_bytes = (
            self._input_index.size if self._input_index else sum(f.size for f in self._files)
        )
        bar_format = _BAR_FORMAT if total_bytes else _UNKNOWN_TOTAL_BAR_FORMAT
        bar: tqdm[Never]
        with track_progress(
            None, "Embedding", total=total_bytes, bar_format=bar_format, smoothing=0
        ) as bar:
            pending = self._iter_input(bar)
            if is_streaming:
                for first in pending:
                    if first:
                        self._write_chunks(embed(self._iter_until_stall(first, pending)), bar)
                    self._writer.save_if_due()
            else:
                self._write_chunks(embed(filter(None, pending)), bar)
            self._handle_unclaimed_documents()
            self._write_chunks(embed(read_stale_records(self._writer, self._versions)), bar)
        self._summarize_columns()
        return self._summary

    def _summarize_columns(self) -> None:
        summary, columns = self._summary, drop_page_column(self._writer.metadata.columns)
        summary.column_types = {name: str(column_type) for name, column_type in columns.items()}
        for name in self._reader_config.metadata_columns:
            if not find_column(columns, name) and (
                summary.embedded.total() or summary.unchanged_count or summary.metadata_count
            ):
                self._skip_record(
                    f"--metadata-columns {name}, because no record has a value for it"
                )

    def _report_stale_documents(self) -> None:
        stale = NameSample()
        for entry in self._writer.catalog.iter_stale(self._versions):
            stale.add(entry.document.name)
        if stale.count:
            self._report(
                f"{stale.count:,} documents are stale, and are embedded again under pooling "
                f"version {self._versions.pooling} and chunking version "
                f"{self._versions.chunking}: {stale.format_names()}"
            )

    def _iter_input(self, bar: "tqdm[Never]") -> Iterator[PendingRecord | None]:
        if self._input_index:
            return self._iter_migrated(self._input_index, bar)
        return chain.from_iterable(self._iter_pending(file, bar) for file in self._files)

    def _iter_migrated(
        self, index: InputIndex, bar: "tqdm[Never]"
    ) -> Iterator[PendingRecord | None]:
        resolver = MigrationResolver(self._writer, index.source, self._policy, self._versions)
        self._is_missing = resolver.is_missing
        for document in index.iter_records():
            try:
                if isinstance(document, LatechunkError):
                    raise document
                yield self._count_outcome(document[0], resolver.resolve_record(*document), bar)
            except LatechunkError as error:
                self._skip_record(str(error))
                resolver.is_complete = False

    def _iter_pending(self, file: InputFile, bar: "tqdm[Never]") -> Iterator[PendingRecord | None]:
        """Yield None for a record that needs no embedding, and at intervals for an idle pipe."""
        config = replace(
            self._reader_config, stored_columns=drop_page_column(self._writer.metadata.columns)
        )
        records: Iterator[Record | LatechunkError | None] = read_records(file, config)
        is_complete = True
        for record in records if file.filesystem else poll_items(records, _POLL_SECONDS):
            pending = None
            try:
                if isinstance(record, LatechunkError):
                    raise record
                if record:
                    outcome = self._resolver.resolve_record(record, file)
                    pending = self._count_outcome(record, outcome, bar)
            except LatechunkError as error:
                is_blank = isinstance(error, BlankInputError)
                if not is_blank or self._resolver.has_stored_documents(file):
                    self._skip_record(str(error))
                is_complete = False
            yield pending
        self._resolver.mark_read(file, is_complete)

    def _count_outcome(
        self, record: Record, outcome: Resolution, bar: "tqdm[Never]"
    ) -> PendingRecord | None:
        """Return `outcome` if `record` must be embedded, and otherwise count it as unchanged."""
        if not isinstance(outcome, str):
            if record.warning:
                self._report(record.warning)
            return outcome
        if bar.total:  # it takes no time, so it must not count toward the throughput
            bar.total -= record.byte_count
        self._summary.unchanged_count += outcome != "metadata"
        self._summary.metadata_count += outcome == "metadata"
        if outcome == "duplicate":
            self._summary.duplicates.add(self._policy.id_prefix + record.name)
        return None

    def _iter_until_stall(
        self, first: PendingRecord, pending: Iterator[PendingRecord | None]
    ) -> Iterator[PendingRecord]:
        """Yield records until the input is too slow to fill a request, so a partial one is sent."""
        self._input_wait_seconds = 0
        record: PendingRecord | None = first
        while True:
            if record:
                yield record
            if self._input_wait_seconds > _MAX_INPUT_WAIT_SECONDS:
                return
            start_time = time.perf_counter()
            try:
                record = next(pending)
            except StopIteration:
                return
            self._input_wait_seconds += time.perf_counter() - start_time

    def _write_chunks(self, results: Iterable[EmbeddedChunks], bar: "tqdm[Never]") -> None:
        summary = self._summary
        for chunks in results:
            self._input_wait_seconds = 0
            failure = chunks.error
            try:
                self._writer.add_chunks(chunks)
            except InvalidMetadataError as error:
                failure = f"the document {chunks.name!r} {error}"
            if failure:
                self._skip_record(failure)
            else:
                summary.embedded[chunks.update.reason] += chunks.is_last
                summary.empty_count += not chunks.texts
            summary.chunk_count += len(chunks.texts)
            summary.token_count += chunks.token_count
            summary.seconds = time.perf_counter() - self._start_time
            postfix = (
                f"{summary.embedded.total():,} documents, {summary.tokens_per_second:,.0f} tokens/s"
            )
            bar.set_postfix_str(postfix, refresh=False)
            bar.update(chunks.byte_count)

    def _handle_unclaimed_documents(self) -> None:
        summary = self._summary
        for entry in self._writer.catalog.iter_unclaimed():
            name, source = entry.document.name, entry.document.provenance.source
            if self._is_missing(entry):
                summary.missing.add(name)
                if self._policy.prune:
                    self._writer.delete_document(entry)
            elif not source:
                summary.unsourced.add(name)
            elif not entry.document.provenance.key and is_deleted_file(source):
                summary.orphaned.add(name)

    def _skip_record(self, reason: str) -> None:
        self._summary.skipped_count += 1
        self._report(f"skipped: {reason}")
