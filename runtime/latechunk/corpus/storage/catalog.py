"""The state that an index will have after the next save. SQLite keeps memory constant."""

import sqlite3
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from latechunk.corpus.storage.entries import DocumentEntry, Provenance, RuleVersions

# One transaction that is never committed: the file is written only when the page cache overflows.
_SCHEMA = """
PRAGMA journal_mode = OFF;
PRAGMA synchronous = OFF;
PRAGMA cache_size = -16384;
BEGIN;
CREATE TABLE documents (
    name TEXT UNIQUE, digest TEXT, row_count INT, source TEXT, key TEXT, pooling INT, chunking INT,
    copied_from TEXT, location TEXT, shard TEXT, spool_start INT, spool_end INT, metadata BLOB
);
CREATE INDEX by_location ON documents (location, key);
CREATE INDEX by_shard ON documents (shard);
CREATE TABLE claims (name TEXT PRIMARY KEY, source_location TEXT) WITHOUT ROWID;
"""
_COLUMNS = (
    "name, digest, row_count, source, key, pooling, chunking, copied_from, location, shard, "
    "spool_start, spool_end"
)
_PLACEHOLDERS = ", ".join("?" * 12)
_PAGE_ROWS = 1024


class CatalogEntry(NamedTuple):
    document: DocumentEntry
    location: str | None
    """Its source with symbolic links resolved. Without a source, the file that its name denotes."""
    shard: str
    spool_range: tuple[int, int] | None = None
    """The byte range of its rows in the spool, until they are saved."""


class Catalog:
    """Each method is one SQL statement, so an interrupt leaves a consistent state."""

    def __init__(self, path: Path) -> None:
        self._database = sqlite3.connect(f"{path.as_uri()}?nolock=1", uri=True)
        self._database.executescript(_SCHEMA)

    def put_entry(
        self, entry: CatalogEntry, previous_name: str | None = None, metadata: bytes | None = None
    ) -> None:
        """Insert or replace `entry`, with its encoded `metadata`.

        With `previous_name`, it takes that entry's position, and by default its metadata.
        """
        name, digest, row_count, (source, key, versions, copied_from) = entry.document
        values = [name, digest, row_count, source, key, *versions, copied_from, *entry[1:3]]
        values += entry.spool_range or (None, None)
        if previous_name is None:
            statement = f"INSERT OR REPLACE INTO documents VALUES ({_PLACEHOLDERS}, ?)"
            self._database.execute(statement, [*values, metadata])
        else:
            statement = (
                f"UPDATE documents SET ({_COLUMNS}) = ({_PLACEHOLDERS}), "
                "metadata = coalesce(?, metadata) WHERE name = ?"
            )
            self._database.execute(statement, [*values, metadata, previous_name])

    def get_metadata(self, name: str) -> bytes | None:
        query = "SELECT metadata FROM documents WHERE name = ?"
        row = self._database.execute(query, [name]).fetchone()
        return row[0] if row else None

    def iter_metadata(self) -> Iterator[bytes]:
        query = "SELECT metadata FROM documents WHERE metadata NOT NULL"
        return (metadata for (metadata,) in self._database.execute(query))

    def delete_entry(self, name: str) -> None:
        self._database.execute("DELETE FROM documents WHERE name = ?", [name])

    def mark_saved(self, shard: str) -> None:
        """Record that the spooled rows of `shard` have been written to it."""
        self._database.execute(
            "UPDATE documents SET spool_start = NULL, spool_end = NULL "
            "WHERE shard = ? AND spool_start NOT NULL",
            [shard],
        )

    def find_by_name(self, name: str) -> CatalogEntry | None:
        return next(iter(self._select("name = ?", name)), None)

    def find_by_location(self, location: str, key: str) -> list[CatalogEntry]:
        return self._select("location = ? AND key = ?", location, key)

    def has_location(self, location: str) -> bool:
        query = "SELECT 1 FROM documents WHERE location = ?"
        return self._database.execute(query, [location]).fetchone() is not None

    def list_shard(self, shard: str) -> list[CatalogEntry]:
        return self._select("shard = ?", shard)

    def iter_unclaimed(self) -> Iterator[CatalogEntry]:
        """Yield the entries that this job's input lacks. They may be deleted meanwhile."""
        return self._iter_pages("NOT EXISTS (SELECT 1 FROM claims WHERE name = documents.name)")

    def iter_stale(self, current: RuleVersions) -> Iterator[CatalogEntry]:
        """Yield the entries that may be stale: those whose versions differ from `current`."""
        return self._iter_pages("(pooling != ? OR chunking != ?)", *current)

    def claim_name(self, name: str, source_location: str) -> str | None:
        """Claim `name` for the record at `source_location`. Return an earlier claim's location."""
        execute = self._database.execute
        if execute("INSERT OR IGNORE INTO claims VALUES (?, ?)", [name, source_location]).rowcount:
            return None
        query = "SELECT source_location FROM claims WHERE name = ?"
        return str(execute(query, [name]).fetchone()[0])

    def is_claimed(self, name: str) -> bool:
        query = "SELECT 1 FROM claims WHERE name = ?"
        return self._database.execute(query, [name]).fetchone() is not None

    def close(self) -> None:
        self._database.close()

    def _select(self, condition: str, *parameters: object) -> list[CatalogEntry]:
        query = f"SELECT {_COLUMNS} FROM documents WHERE {condition}"
        return [_decode_row(*row) for row in self._database.execute(query, parameters)]

    def _iter_pages(self, condition: str, *parameters: object) -> Iterator[CatalogEntry]:
        query = (
            f"SELECT rowid, {_COLUMNS} FROM documents WHERE {condition} AND rowid > ? "
            f"ORDER BY rowid LIMIT {_PAGE_ROWS}"
        )
        last_rowid = 0
        while rows := self._database.execute(query, [*parameters, last_rowid]).fetchall():
            last_rowid = rows[-1][0]
            yield from (_decode_row(*row[1:]) for row in rows)


def _decode_row(*row: Any) -> CatalogEntry:
    name, digest, row_count, source, key, pooling, chunking, copied_from = row[:8]
    location, shard, start, end = row[8:]
    provenance = Provenance(source, key, RuleVersions(pooling, chunking), copied_from)
    document = DocumentEntry(name, digest, row_count, provenance)
    return CatalogEntry(document, location, shard, None if start is None else (start, end))
