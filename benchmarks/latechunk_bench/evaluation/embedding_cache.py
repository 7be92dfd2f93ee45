"""A SQLite cache of a model's full-dimension vectors."""

import hashlib
import json
import sqlite3
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from latechunk.core.literals import ChunkSize, Dtype
from latechunk.corpus.storage.shard import compute_digest
from latechunk.errors import LatechunkError
from latechunk.frontend.base import BaseEmbedder
from latechunk.utils.array_types import Array, IndexArray
from latechunk.utils.progress import track_progress

Content = str | list[str]

_SCHEMA = """
PRAGMA journal_mode = WAL;
PRAGMA synchronous = NORMAL;
CREATE TABLE IF NOT EXISTS vectors (key BLOB PRIMARY KEY, ends BLOB, vectors BLOB);
"""


class EmbeddedDocument(NamedTuple):
    ends: IndexArray
    """The end offset of each chunk, in characters."""
    vectors: Array


def open_database(path: str = "") -> sqlite3.Connection:
    """Open the cache database at `path`. An empty `path` opens a temporary file."""
    database = sqlite3.connect(path, isolation_level=None)
    database.executescript(_SCHEMA)
    return database


class EmbeddingCache:
    """Embeds with `model` on a cache miss. `identity` must change whenever its vectors can."""

    def __init__(
        self, model: BaseEmbedder, name: str, identity: str, database: sqlite3.Connection
    ) -> None:
        self.name, self.info = name, model.info
        self._model, self._identity, self._database = model, identity, database
        self._dtype: Dtype = "int8" if model.info.head == "tanh" else "float32"

    def embed_queries(self, texts: list[str]) -> Array:
        """Return the query vectors of `texts`."""
        keys = [self._compute_key("query", text) for text in texts]
        if missing := {
            key: text for key, text in zip(keys, texts, strict=True) if not self._has_entry(key)
        }:
            vectors = self._model.embed_queries(list(missing.values()), dtype=self._dtype)
            for key, vector in zip(missing, vectors, strict=True):
                self._write_entry(key, [0], vector)
        return np.concatenate([self._read_entry(key).vectors for key in keys])

    def embed_documents(
        self,
        get_contents: Callable[[], Iterable[Content]],
        label: str,
        window: int | None = None,
        chunk_size: ChunkSize | None = None,
    ) -> Iterator[EmbeddedDocument]:
        """Embed the documents from `get_contents`, reporting progress under `label`.

        `get_contents` is called twice: to embed the cache misses, and to return all results in
        order.
        """
        params = self.info.resolve_params("documents", None, window, chunk_size)
        pending_keys: deque[bytes] = deque()

        def compute_key(content: Content) -> bytes:
            return self._compute_key(f"{params.window} {params.chunk_size}", content)

        def iter_cache_misses() -> Iterator[Content]:
            for content in track_progress(get_contents(), label, unit="text", leave=False):
                if (key := compute_key(content)) not in pending_keys and not self._has_entry(key):
                    pending_keys.append(key)
                    yield content

        results = self._model.stream(
            iter_cache_misses(), dtype=self._dtype, window=window, chunk_size=chunk_size
        )
        for result in results:
            self._write_entry(pending_keys[0], [end for _, end in result.spans], result.vectors)
            pending_keys.popleft()
        return (self._read_entry(compute_key(content)) for content in get_contents())

    def embed_without_context(
        self, get_texts: Callable[[], Iterable[str]], label: str, window: int
    ) -> Iterator[EmbeddedDocument]:
        """Embed each text from `get_texts` as one chunk without context.

        `window` is raised to the model's long window, so that a text takes one forward pass.
        """
        window = max(window, self.info.long_window)
        return self.embed_documents(lambda: ([text] for text in get_texts()), label, window)

    def count_tokens(self, texts: list[str]) -> list[int]:
        """Return the tokens that each of `texts` adds to a document.

        This embeds them, because a server has no tokenization endpoint.
        """
        documents = self._model.stream([["a"], *(["a", text] for text in texts)])
        base_count, *counts = (document.tokens for document in documents)
        return [count - base_count for count in counts]

    def _compute_key(self, namespace: str, content: Content) -> bytes:
        if not isinstance(content, str | list):
            raise LatechunkError(f"{content!r:.60} must be a string or a list of strings")
        versions = self.info.pooling_version, self.info.chunking_version
        return hashlib.sha256(
            json.dumps([self._identity, versions, namespace, compute_digest(content)]).encode()
        ).digest()

    def _has_entry(self, key: bytes) -> bool:
        return bool(self._database.execute("SELECT 1 FROM vectors WHERE key = ?", [key]).fetchone())

    def _write_entry(self, key: bytes, ends: list[int], vectors: Array) -> None:
        row = key, np.array(ends, np.int64).tobytes(), vectors.tobytes()
        self._database.execute("INSERT OR REPLACE INTO vectors VALUES (?, ?, ?)", row)

    def _read_entry(self, key: bytes) -> EmbeddedDocument:
        query = "SELECT ends, vectors FROM vectors WHERE key = ?"
        ends, vectors = self._database.execute(query, [key]).fetchone()
        rows = np.frombuffer(vectors, self._dtype).reshape(-1, self.info.dimensions[-1])
        return EmbeddedDocument(np.frombuffer(ends, np.int64), rows)
