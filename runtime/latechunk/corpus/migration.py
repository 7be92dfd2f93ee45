"""Match the documents of an input index with those of the output index.

A document keeps its name, source and key, so that its file later updates it. It also records the
index that it was copied from, which limits what a later copy may replace and prune.
"""

from typing import Literal

from latechunk.corpus.identity import Resolution, UpdatePolicy, update_unchanged
from latechunk.corpus.readers.records import Record
from latechunk.corpus.storage.catalog import CatalogEntry
from latechunk.corpus.storage.embedded_chunks import DocumentUpdate
from latechunk.corpus.storage.entries import Provenance, RuleVersions
from latechunk.corpus.storage.index_writer import IndexWriter
from latechunk.errors import LatechunkError
from latechunk.io.sources import PIPE_SOURCE


class MigrationResolver:
    """The counterpart of `IdentityResolver` for the input index with the URI `index_source`."""

    def __init__(
        self, writer: IndexWriter, index_source: str, policy: UpdatePolicy, versions: RuleVersions
    ) -> None:
        self._writer, self._catalog = writer, writer.catalog
        self._index_source, self._policy, self._versions = index_source, policy, versions
        self._resolve_source = writer.locator.resolve_source
        self.is_complete = True
        """Whether every document so far was read and accepted."""

    def resolve_record(self, record: Record, original: Provenance) -> Resolution:
        """Return `record` if it must be embedded. `original` is its provenance in the input.

        Raises:
            LatechunkError: It would replace a document from another source.
        """
        versions = self._versions.apply_to(record.content)
        provenance = original._replace(versions=versions, copied_from=self._index_source)
        has_location = original.source not in (None, PIPE_SOURCE)
        location = self._resolve_source(original.source) if has_location else None
        stored = self._catalog.find_by_name(record.name)
        if not stored and location:
            matches = self._catalog.find_by_location(location, original.key)
            stored = next(
                (m for m in matches if not self._catalog.is_claimed(m.document.name)), None
            )
        self._catalog.claim_name(record.name, record.source_location)
        if not stored:
            return record, DocumentUpdate("new", provenance, None, record.metadata)

        document = stored.document
        is_same_text = document.digest == record.digest
        is_same_source = self._is_copy(stored) or (location and stored.location == location)
        if not is_same_source and not self._policy.replace:
            if is_same_text:
                return "duplicate"
            raise LatechunkError(
                f"{record.source_location}, would replace a document of that name from another "
                "source: give --replace, or embed into a new index"
            )
        reason: Literal["changed", "renamed", "stale"]
        if record.name != document.name:
            self._catalog.claim_name(document.name, record.source_location)
            reason = "renamed"
        elif not is_same_text:
            reason = "changed"
        elif document.provenance.versions.apply_to(record.content).is_stale(self._versions):
            reason = "stale"
        else:
            # The output may have learned a source that the input predates.
            known = provenance if original.source else document.provenance
            self._writer.set_provenance(stored, known)
            return update_unchanged(self._writer, record.name, record)
        return record, DocumentUpdate(reason, provenance, document.name, record.metadata)

    def is_missing(self, unclaimed: CatalogEntry) -> bool:
        """Return whether this document was copied from the input index, which no longer has it."""
        return self.is_complete and self._is_copy(unclaimed)

    def _is_copy(self, entry: CatalogEntry) -> bool:
        source = entry.document.provenance.copied_from
        return bool(source) and self._resolve_source(source) == self._resolve_source(
            self._index_source
        )
