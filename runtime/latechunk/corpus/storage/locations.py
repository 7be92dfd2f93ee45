"""Find the file that a stored document came from, whichever way its path is written."""

import os
import re
from functools import lru_cache
from pathlib import Path

from latechunk.corpus.storage.catalog import CatalogEntry
from latechunk.corpus.storage.entries import DocumentEntry
from latechunk.io.sources import create_local_source, resolve_source
from latechunk.io.urls import redact_url

_CACHED_SOURCES = 4096
_FILE_AND_ROW = re.compile(r"(.*\.\w+)(:\d+)", re.DOTALL)


class Locator:
    def __init__(self, index_directory: Path) -> None:
        self._base_directories = (Path.cwd(), index_directory.parent)
        self.resolve_source = lru_cache(_CACHED_SOURCES)(resolve_source)

    def create_entry(
        self, document: DocumentEntry, shard: str, spool_range: tuple[int, int] | None = None
    ) -> CatalogEntry:
        if source := document.provenance.source:
            return CatalogEntry(document, self.resolve_source(source), shard, spool_range)
        # An earlier release recorded no source, but named a document after its path or URL.
        match = _FILE_AND_ROW.fullmatch(document.name)
        path, key = match.groups() if match else (document.name, "")
        document = document._replace(provenance=document.provenance._replace(key=key))
        return CatalogEntry(document, self._guess_location(path), shard, spool_range)

    def _guess_location(self, path: str) -> str | None:
        if "://" in path:
            return redact_url(path)
        candidates = (directory / path for directory in self._base_directories)
        existing = next(filter(os.path.isfile, candidates), None)
        return self.resolve_source(create_local_source(existing)) if existing else None
