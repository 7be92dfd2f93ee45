"""A document's embedded chunks, as the index writer receives them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np

from latechunk.corpus.storage.entries import Provenance
from latechunk.corpus.storage.metadata import MetadataValue
from latechunk.utils.array_types import Array, IndexArray


class DocumentUpdate(NamedTuple):
    """Why a document is embedded, and what the index will record of it."""

    reason: Literal["new", "changed", "renamed", "stale"] = "new"
    provenance: Provenance = Provenance()
    previous_name: str | None = None
    """The name of the stored document that it replaces."""
    metadata: Mapping[str, MetadataValue] = {}
    """The other columns keep the values of the document that it replaces."""


@dataclass(frozen=True)
class EmbeddedChunks:
    """Consecutive chunks of one document. Only a very long document has several such parts."""

    name: str
    digest: str
    byte_count: int
    """Input bytes covered by these chunks, for the progress bar."""
    update: DocumentUpdate = field(default_factory=DocumentUpdate)
    is_last: bool = True
    error: str | None = None
    """The cause of the document's failure. Its earlier chunks are then discarded."""
    token_count: int = 0
    texts: list[str] = field(default_factory=list)
    boundaries: IndexArray = field(default_factory=lambda: np.zeros(1, np.int64))
    vectors: Array = field(default_factory=lambda: np.empty(0))
