"""The one rule for what names a document, and for when a run may replace it.

A document is its source file and its key in that file. It keeps the name that it was first stored
under. A record from another source replaces it only if the user asks.
"""

from dataclasses import dataclass, replace
from pathlib import PurePosixPath
from typing import Literal

from latechunk.corpus.embedding import PendingRecord
from latechunk.corpus.readers.records import MAX_ID_CHARACTERS, Record
from latechunk.corpus.storage.catalog import CatalogEntry
from latechunk.corpus.storage.embedded_chunks import DocumentUpdate
from latechunk.corpus.storage.entries import Provenance, RuleVersions
from latechunk.corpus.storage.index_writer import IndexWriter
from latechunk.corpus.storage.metadata_store import InvalidMetadataError
from latechunk.errors import LatechunkError
from latechunk.io.file_formats import TEXT_SUFFIXES
from latechunk.io.files import InputFile, InputListing
from latechunk.io.sources import PIPE_SOURCE, create_local_source, format_source, is_deleted_file

type Resolution = PendingRecord | Literal["unchanged", "metadata", "duplicate"]
"""A record to embed, or why it needs no embedding. With `metadata`, only that has changed."""


def update_unchanged(writer: IndexWriter, name: str, record: Record) -> Resolution:
    """Apply the metadata of `record` to the document `name`, which has the same text."""
    try:
        return "metadata" if writer.update_metadata(name, record.metadata) else "unchanged"
    except InvalidMetadataError as error:
        raise LatechunkError(f"{record.source_location}, {error}") from error


@dataclass(frozen=True)
class UpdatePolicy:
    id_prefix: str = ""
    replace: bool = False
    """Whether a record may replace a document of the same name from another source."""
    prune: bool = False
    """Whether to delete the documents that the input no longer has."""

    def __post_init__(self) -> None:
        if not self.id_prefix.isprintable() or len(self.id_prefix) > MAX_ID_CHARACTERS:
            raise LatechunkError(
                f"--id-prefix must be printable text of at most {MAX_ID_CHARACTERS:,} characters"
            )

    def get_source(self, file: InputFile) -> str:
        """Return the source of `file`. Only the id prefix distinguishes two pipes."""
        return file.source if file.filesystem else PIPE_SOURCE + self.id_prefix


class IdentityResolver:
    """Matches one job's records with an index's documents."""

    def __init__(
        self,
        writer: IndexWriter,
        listing: InputListing,
        policy: UpdatePolicy,
        versions: RuleVersions,
    ) -> None:
        self._writer, self._catalog = writer, writer.catalog
        self._patterns, self._policy, self._versions = listing.patterns, policy, versions
        self._resolve_source = writer.locator.resolve_source
        self._input_locations = {self._resolve_source(policy.get_source(f)) for f in listing.files}
        self._complete_locations: set[str | None] = set()
        self._contested_locations: set[str | None] = set()
        self._has_matched_file = False
        self._last_checked = "", False

    def resolve_record(self, record: Record, file: InputFile) -> Resolution:
        """Return the record under its final name if it must be embedded, or else why it need not.

        Raises:
            LatechunkError: It would replace a document that it may not.
        """
        source = self._policy.get_source(file)
        location = self._resolve_source(source)
        name, stored = self._find_stored(record, file, location)
        is_foreign = stored is not None and not self._is_same_source(stored, file, location)
        is_same_text = stored is not None and stored.document.digest == record.digest
        is_conflict = is_foreign and not is_same_text and not self._policy.replace
        if stored and is_conflict and not self._catalog.is_claimed(name):
            self._contested_locations.add(stored.location)
            raise self._create_conflict(record, stored)
        if first_location := self._catalog.claim_name(name, record.source_location):
            is_same_file = first_location.startswith(file.name)
            advice = "" if is_same_file else ": embed each file with a different --id-prefix"
            raise LatechunkError(
                f"{record.source_location}, repeats the id {name!r} of {first_location}{advice}"
            )
        provenance = Provenance(source, record.key, self._versions.apply_to(record.content))
        if not stored:
            return replace(record, name=name), DocumentUpdate(
                "new", provenance, None, record.metadata
            )

        document = stored.document
        self._has_matched_file |= record.raw_id is None
        is_duplicate = is_foreign and not self._policy.replace and self._is_retained(stored)
        if is_duplicate:
            provenance = document.provenance._replace(versions=provenance.versions)
        reason: Literal["changed", "renamed", "stale"]
        if name != document.name:
            self._catalog.claim_name(document.name, record.source_location)
            reason = "renamed"
        elif not is_same_text:
            reason = "changed"
        elif document.provenance.versions.apply_to(record.content).is_stale(self._versions):
            reason = "stale"
        else:
            if is_duplicate or (stored.location == location and document.provenance.source):
                # Another form of the same path is no reason to rewrite a shard.
                provenance = provenance._replace(
                    source=document.provenance.source, copied_from=document.provenance.copied_from
                )
            self._writer.set_provenance(stored, provenance)
            return "duplicate" if is_duplicate else update_unchanged(self._writer, name, record)
        metadata = {} if is_duplicate else record.metadata
        return replace(record, name=name), DocumentUpdate(
            reason, provenance, document.name, metadata
        )

    def mark_read(self, file: InputFile, is_complete: bool) -> None:
        """Record whether every record of `file` was accepted. Several pipes can be one source."""
        if (source := self._policy.get_source(file)) != PIPE_SOURCE:
            locations = self._complete_locations if is_complete else self._contested_locations
            locations.add(self._resolve_source(source))

    def has_stored_documents(self, file: InputFile) -> bool:
        source = self._policy.get_source(file)
        return source != PIPE_SOURCE and self._catalog.has_location(self._resolve_source(source))

    def is_missing(self, unclaimed: CatalogEntry) -> bool:
        """Return whether the input should hold this document, and certainly does not."""
        if unclaimed.location in self._contested_locations:
            return False  # it may be the stored version of a record that was rejected
        if unclaimed.location in self._input_locations:
            return unclaimed.location in self._complete_locations
        name, source = unclaimed.document.name, unclaimed.document.provenance.source
        if not source:
            # Its name is a path from the working directory only if those of its siblings are.
            if not self._has_matched_file or not name.lower().endswith(TEXT_SUFFIXES):
                return False
            source = unclaimed.location or create_local_source(name)
        return self._is_missing_source(source)

    def _find_stored(
        self, record: Record, file: InputFile, location: str
    ) -> tuple[str, CatalogEntry | None]:
        """Return the record's name in the index, and the entry that it is or collides with."""
        prefix = self._policy.id_prefix
        name = prefix + record.name
        by_name = self._catalog.find_by_name(name)
        if by_name and by_name.location == location and by_name.document.provenance.source:
            return name, by_name
        matches = self._catalog.find_by_location(location, record.key)
        if by_name in matches or (by_name and not by_name.document.provenance.source):
            return name, by_name
        if location == PIPE_SOURCE:
            return name, by_name
        existing = next(iter(matches), None) or self._find_unsourced(record, file)
        if not existing:
            return name, by_name
        if existing.document.name.startswith(prefix):
            return existing.document.name, existing
        if by_name:  # a rename cannot also replace, because the two may be in different shards
            raise LatechunkError(
                f"{record.source_location}, cannot be renamed from {existing.document.name!r} "
                f"to {name!r}, which already exists: remove one with `latechunk delete`"
            )
        return name, existing

    def _find_unsourced(self, record: Record, file: InputFile) -> CatalogEntry | None:
        """Look up the other names that an earlier release may have given the record."""
        if not self._writer.has_unsourced_documents:
            return None
        if record.raw_id is not None:
            # Under a prefix, the id may be another table's.
            names, needs_same_text = [record.raw_id], bool(self._policy.id_prefix)
        elif "://" in file.name:  # it was named without its query
            names, needs_same_text = [file.name.partition("?")[0] + record.key], False
        else:  # it was named from another working directory
            parts = PurePosixPath(format_source(file.source) + record.key).parts
            names = [str(PurePosixPath(*parts[start:])) for start in range(len(parts))]
            needs_same_text = True
        for entry in filter(None, map(self._catalog.find_by_name, names)):
            if entry.document.provenance.source or self._catalog.is_claimed(entry.document.name):
                continue
            if not needs_same_text or (
                entry.document.digest == record.digest and not entry.location
            ):
                return entry
        return None

    def _is_same_source(self, stored: CatalogEntry, file: InputFile, location: str) -> bool:
        if stored.document.provenance.source:
            return stored.location == location != PIPE_SOURCE
        # Without a source the name must be trusted, unless it is a URL that has lost its query.
        return "://" not in file.name or "?" not in file.name or "://" not in stored.document.name

    def _is_retained(self, stored: CatalogEntry) -> bool:
        """Return whether `stored`'s own source still exists, outside this job's input."""
        source = stored.document.provenance.source
        if not source or source == PIPE_SOURCE or stored.location in self._input_locations:
            return False
        return not is_deleted_file(source) and not self._is_missing_source(source)

    def _is_missing_source(self, source: str) -> bool:
        if source != self._last_checked[0]:  # a table's documents are adjacent
            self._last_checked = (
                source,
                any(pattern.is_missing_source(source) for pattern in self._patterns),
            )
        return self._last_checked[1]

    def _create_conflict(self, record: Record, stored: CatalogEntry) -> LatechunkError:
        source = stored.document.provenance.source
        origin = format_source(source) if source else "this URL with an unknown query"
        return LatechunkError(
            f"{record.source_location}, would replace the document {stored.document.name!r}, "
            f"which came from {origin}: give --id-prefix to keep both, or --replace"
        )
