"""Delete documents from an index, without a model."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from latechunk.corpus.search import Index
from latechunk.corpus.storage.catalog import CatalogEntry
from latechunk.corpus.storage.index_writer import open_index_writer
from latechunk.corpus.summary import NameSample
from latechunk.errors import LatechunkError
from latechunk.io.sources import create_local_source, resolve_source
from latechunk.io.urls import redact_url


@dataclass(frozen=True)
class Selection:
    """A document is selected if any field matches it."""

    names: Sequence[str] = ()
    sources: Sequence[str] = ()
    """Files, directories or URLs. They need not exist."""
    id_prefixes: Sequence[str] = ()
    no_source: bool = False


def delete_documents(index_directory: Path, selection: Selection) -> NameSample:
    """Delete the documents that `selection` matches from the index in `index_directory`.

    If any selector matches no document, raise and delete nothing.
    """
    if not all([*selection.sources, *selection.id_prefixes]):
        raise LatechunkError("--source and --id-prefix must not be empty")
    matcher = _SelectionMatcher(selection)
    if not matcher.unmatched:
        raise LatechunkError("give the names of documents, --source, --id-prefix or --no-source")
    index, deleted = Index(index_directory), NameSample()
    with open_index_writer(
        index_directory, index.settings, index.origin, index.model_name
    ) as writer:
        for entry in writer.catalog.iter_unclaimed():
            matcher.match_entry(entry)
        if matcher.unmatched:
            raise LatechunkError(
                f"nothing was deleted, because no document in {index_directory} matches "
                + ", ".join(sorted(matcher.unmatched))
            )
        for entry in filter(matcher.match_entry, writer.catalog.iter_unclaimed()):
            writer.delete_document(entry)
            deleted.add(entry.document.name)
    return deleted


class _SelectionMatcher:
    def __init__(self, selection: Selection) -> None:
        self._selection, self._names = selection, set(selection.names)
        self._locations = {
            f"--source {redact_url(source)}": _resolve_location(source).rstrip("/")
            for source in selection.sources
        }
        self.unmatched = {
            *map(repr, selection.names),
            *self._locations,
            *(f"--id-prefix {prefix}" for prefix in selection.id_prefixes),
            *["--no-source"] * selection.no_source,
        }

    def match_entry(self, entry: CatalogEntry) -> bool:
        name, selection = entry.document.name, self._selection
        selectors = [repr(name)] * (name in self._names)
        selectors += [f"--id-prefix {p}" for p in selection.id_prefixes if name.startswith(p)]
        selectors += [
            selector
            for selector, location in self._locations.items()
            if f"{entry.location}/".startswith(f"{location}/")
        ]
        if selection.no_source and not entry.document.provenance.source:
            selectors.append("--no-source")
        self.unmatched.difference_update(selectors)
        return bool(selectors)


def _resolve_location(source: str) -> str:
    return resolve_source(redact_url(source) if "://" in source else create_local_source(source))
