"""What an index records of each document, and its encoding in a shard's footer."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cache
from typing import NamedTuple, Self

from latechunk.core.requests import ModelInfo
from latechunk.io.sources import relocate_source

DOCUMENTS_KEY = b"latechunk.documents"
PROVENANCE_KEY = b"latechunk.provenance"
VERSIONS_KEY = b"latechunk.versions"


class RuleVersions(NamedTuple):
    """The versions of the pooling and chunking rules. A shard that records none has version 1."""

    pooling: int = 1
    chunking: int | None = 1
    """None for a document of ready chunks, which no chunking rule affects."""

    @classmethod
    def from_model(cls, info: ModelInfo) -> Self:
        return cls(info.pooling_version, info.chunking_version)

    def is_stale(self, current: "RuleVersions") -> bool:
        return self.pooling != current.pooling or self.chunking not in (None, current.chunking)

    def apply_to(self, content: str | list[str]) -> Self:
        """Return the versions that affect a document with this `content`."""
        return self if isinstance(content, str) else self._replace(chunking=None)


class Provenance(NamedTuple):
    source: str | None = None
    """None if the shard predates sources."""
    key: str = ""
    """`Record.key`."""
    versions: RuleVersions = RuleVersions()
    copied_from: str | None = None
    """The URI of the input index that its text was read from."""


class DocumentEntry(NamedTuple):
    """In a shard, a document's rows follow those of the entry before it."""

    name: str
    digest: str
    row_count: int
    provenance: Provenance = Provenance()


def encode_entries(entries: Sequence[DocumentEntry], index_uri: str) -> dict[bytes, str]:
    """Return the footer metadata of `entries`. Readers of format 2 need only `DOCUMENTS_KEY`."""
    provenances = [entry.provenance for entry in entries]
    sources = dict.fromkeys(provenance.source for provenance in provenances)
    if has_copies := any(provenance.copied_from for provenance in provenances):
        sources |= dict.fromkeys(provenance.copied_from for provenance in provenances)
    source_indexes = {source: index for index, source in enumerate(sources)}
    documents = [[source_indexes[p.source], p.key, *p.versions] for p in provenances]
    counts = Counter(entry.provenance.versions for entry in entries if entry.row_count)
    provenance: dict[str, object] = {
        "index": index_uri,
        "sources": list(sources),
        "documents": documents,
    }
    if has_copies:
        provenance["copied_from"] = [source_indexes[p.copied_from] for p in provenances]
    return {
        DOCUMENTS_KEY: json.dumps([entry[:3] for entry in entries]),
        PROVENANCE_KEY: json.dumps(provenance),
        VERSIONS_KEY: json.dumps([[*versions, count] for versions, count in counts.items()]),
    }


def decode_entries(metadata: Mapping[bytes, bytes], index_uri: str | None) -> list[DocumentEntry]:
    """Decode footer `metadata`. Provenance is included if the current `index_uri` is given."""
    entries = [DocumentEntry(*fields) for fields in json.loads(metadata[DOCUMENTS_KEY])]
    if not index_uri or PROVENANCE_KEY not in metadata:
        return entries
    recorded = json.loads(metadata[PROVENANCE_KEY])

    @cache
    def get_source(index: int) -> str | None:
        source: str | None = recorded["sources"][index]
        return source and relocate_source(source, recorded["index"], index_uri)

    copies = [*map(get_source, recorded.get("copied_from", ()))] or [None] * len(entries)
    provenances = (
        Provenance(get_source(index), key, RuleVersions(*versions), copied_from)
        for (index, key, *versions), copied_from in zip(recorded["documents"], copies, strict=True)
    )
    return [e._replace(provenance=p) for e, p in zip(entries, provenances, strict=True)]


def decode_version_counts(metadata: Mapping[bytes, bytes]) -> Counter[RuleVersions] | None:
    """Return the number of nonempty documents by version, or None if `metadata` predates it."""
    if VERSIONS_KEY not in metadata:
        return None
    counts = json.loads(metadata[VERSIONS_KEY])
    return Counter({RuleVersions(*versions): count for *versions, count in counts})
