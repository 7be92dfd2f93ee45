"""Exact search, in which a document scores as its best chunk."""

import os
import threading
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import pyarrow as pa

from latechunk.core.requests import ModelInfo, validate_range
from latechunk.corpus.filters import MetadataFilter
from latechunk.corpus.ranking import compute_document_scores, select_top_k
from latechunk.corpus.storage.entries import RuleVersions
from latechunk.corpus.storage.metadata import (
    PAGE_COLUMN,
    create_column,
    drop_page_column,
    merge_columns,
)
from latechunk.corpus.storage.shard import (
    Shard,
    get_file_id,
    list_shard_paths,
    read_shards,
    validate_index_config,
    validate_vector_space,
)
from latechunk.corpus.storage.vector_cache import ShardVectors, VectorCache
from latechunk.errors import LatechunkError
from latechunk.frontend.base import BaseEmbedder
from latechunk.utils.array_types import Array, FloatArray
from latechunk.utils.serialization import Key, from_stored
from latechunk.utils.system import count_usable_cores

_MAX_READ_ATTEMPTS = 20


class StaleIndexWarning(UserWarning):
    """An index holds rows from other pooling or chunking rules than the model's."""


@dataclass(frozen=True)
class Passage:
    chunk: Annotated[int, Key("chunk")]
    start: Annotated[int, Key("start")]
    end: Annotated[int, Key("end")]
    text: Annotated[str, Key("text")]
    score: Annotated[float, Key("score")]
    page_number: Annotated[int | None, Key(PAGE_COLUMN)] = None
    """From 1, in a PDF."""


@dataclass(frozen=True)
class Hit:
    document: Annotated[str, Key("document")]
    score: Annotated[float, Key("score")]
    best: Annotated[Passage, Key("best")]
    supporting: Annotated[list[Passage], Key("supporting")]
    """The document's next best chunks."""
    metadata: Annotated[dict[str, Any], Key("metadata")] = field(default_factory=dict)


@dataclass(frozen=True)
class _LoadedShard:
    shard: Shard
    matrix: ShardVectors
    is_live: Array
    """For each of its documents, whether no later shard supersedes it."""
    columns: dict[str, pa.Array] = field(default_factory=dict)
    """The metadata columns that a filter has read, with a value for each document."""

    def count_versions(self) -> Counter[RuleVersions]:
        """Count the documents that have rows."""
        if self.shard.version_counts is not None:
            return self.shard.version_counts
        has_rows = np.diff(self.matrix.ends, prepend=0) > 0
        return Counter({RuleVersions(): int((self.is_live & has_rows).sum())})

    def compute_scores(
        self, query: FloatArray, where: MetadataFilter
    ) -> tuple[FloatArray, FloatArray]:
        """Return the scores of the chunks and of the documents. Those outside `where` get -inf."""
        is_selected = where.compute_mask(self._read_column, self.is_live)
        if not is_selected.any():
            return np.empty(0, np.float32), np.full(len(is_selected), -np.inf, np.float32)
        chunks = self.matrix.compute_cosines(query)
        documents = compute_document_scores(chunks, self.matrix.ends)
        documents[~is_selected] = -np.inf
        return chunks, documents

    def create_hit(self, document: int, scores: FloatArray, count: int) -> Hit:
        ends = self.matrix.ends
        start = ends[document - 1] if document else 0
        rows = start + select_top_k(scores[start : ends[document]], count)
        passages = []
        for row, fields in zip(rows, self._read_rows(rows), strict=True):
            metadata = {
                name: fields.pop(name) for name in drop_page_column(self.shard.metadata_columns)
            }
            passages.append(from_stored(Passage, fields | {"score": float(scores[row])}))
        best, *others = passages
        return Hit(self.matrix.names[document].as_py(), best.score, best, others, metadata)

    def _read_column(self, name: str, column_type: pa.DataType) -> pa.Array:
        if name not in self.columns:
            ends, stored_type = self.matrix.ends, self.shard.metadata_columns.get(name)
            if stored_type is None or not self.shard.row_count:
                return pa.nulls(len(ends), column_type)
            batches = self.shard.iter_first_rows(ends, name)
            column = pa.concat_arrays([batch[name] for batch in batches])
            if stored_type != column_type:  # a job is widening it
                column = create_column(column.to_pylist(), column_type)
            has_rows = np.diff(ends, prepend=0) > 0
            self.columns[name] = column.take(pa.array(has_rows.cumsum() - 1, mask=~has_rows))
        return self.columns[name]

    def _read_rows(self, rows: Array) -> Iterator[dict[str, Any]]:
        columns = ["chunk", "start", "end", "text", *self.shard.metadata_columns]
        with self.shard.open() as file:
            groups = map(file.metadata.row_group, range(file.num_row_groups))
            starts = np.cumsum([0, *(group.num_rows for group in groups)])
            # An Arrow thread that still holds a Python buffer at exit would deadlock the process.
            read = cache(partial(file.read_row_group, columns=columns, use_threads=False))
            for row, group in zip(rows, np.searchsorted(starts, rows, "right") - 1, strict=True):
                yield from read(group).slice(row - starts[group], 1).to_pylist()


class Index:
    """An index directory that `latechunk embed` wrote or is writing. It is thread-safe."""

    def __init__(self, directory: str | os.PathLike[str]) -> None:
        self.directory = Path(directory)
        newest = self._newest_shard = self._retry_if_replaced(self._read_shards)[-1]
        self.settings, self.origin = newest.config, newest.origin
        self.model_name = newest.model_name
        self._lock = threading.Lock()
        self._thread_count = count_usable_cores()
        self._loaded: tuple[list[str], list[_LoadedShard]] = [], []

    def search(
        self,
        model: BaseEmbedder,
        query: str,
        k: int = 10,
        supporting: int = 2,
        *,
        where: Mapping[str, Any] | None = None,
    ) -> list[Hit]:
        """Return the `k` best documents for `query`, which is embedded with `model`.

        Each hit has the document's best chunk, and at most `supporting` next best chunks.
        `where` maps metadata columns to a value, or to a list of alternatives. Only documents that
        match in every column are ranked.
        """
        validate_range("k", k, 1, 2**31)
        validate_range("supporting", supporting, 0, 2**31)
        validate_vector_space(self._newest_shard, model.info.fingerprint, model.info.name)
        [vector] = model.embed_queries([query], dimensions=self.settings.dimensions)
        where = {} if where is None else where
        hits = self._retry_if_replaced(partial(self._find_hits, vector, k, supporting, where))
        self._warn_if_stale(model.info)
        return hits

    def _warn_if_stale(self, info: ModelInfo) -> None:
        counts = sum(
            (loaded.count_versions() for loaded in self._loaded[1]), Counter[RuleVersions]()
        )
        current = RuleVersions.from_model(info)
        if stale_count := sum(n for versions, n in counts.items() if versions.is_stale(current)):
            warnings.warn(
                f"{stale_count:,} of the {counts.total():,} documents in {self.directory} were "
                "embedded under other pooling or chunking rules. `latechunk embed` updates them.",
                StaleIndexWarning,
                stacklevel=3,
            )

    def _find_hits(
        self, query: FloatArray, k: int, supporting: int, where: Mapping[str, Any]
    ) -> list[Hit]:
        with ThreadPoolExecutor(self._thread_count) as pool:
            loaded_shards = self._load_shards(pool)
            columns = merge_columns(loaded.shard.metadata_columns for loaded in loaded_shards)
            score = partial(
                _LoadedShard.compute_scores,
                query=query,
                where=MetadataFilter(where, drop_page_column(columns)),
            )
            # BLAS is already multithreaded.
            map_shards = map if self.settings.dtype == "float32" else pool.map
            scored = list(map_shards(score, loaded_shards))
        scores = np.concatenate([documents for _, documents in scored])
        starts = np.cumsum([0, *(len(loaded.is_live) for loaded in loaded_shards)])
        best = select_top_k(scores, k)
        best = best[np.isfinite(scores[best])]
        return [
            loaded_shards[shard_index].create_hit(
                document - starts[shard_index], scored[shard_index][0], 1 + supporting
            )
            for document, shard_index in zip(
                best, np.searchsorted(starts, best, "right") - 1, strict=True
            )
        ]

    def _load_shards(self, pool: ThreadPoolExecutor) -> list[_LoadedShard]:
        with self._lock:
            file_ids = [get_file_id(path) for path in list_shard_paths(self.directory)]
            if not file_ids or file_ids != self._loaded[0]:
                shards, vector_cache = self._read_shards(), VectorCache(self.directory)
                validate_index_config(shards[0], self.settings, self.model_name)
                vector_cache.prune(shard.file_id for shard in shards)
                matrices = list(
                    pool.map(partial(ShardVectors.from_shard, cache=vector_cache), shards)
                )
                self._loaded = (
                    file_ids,
                    list(map(_LoadedShard, shards, matrices, _compute_live_masks(matrices))),
                )
            return self._loaded[1]

    def _read_shards(self) -> list[Shard]:
        if shards := read_shards(self.directory):
            return shards
        raise LatechunkError(f"{self.directory} is not an index. `latechunk embed` creates one.")

    def _retry_if_replaced[T](self, read: Callable[[], T]) -> T:
        """Retry `read`, because a job may replace a shard after it has been listed."""
        for _ in range(_MAX_READ_ATTEMPTS):
            with suppress(FileNotFoundError):
                return read()
        raise LatechunkError(
            f"could not read {self.directory}: a shard was replaced during each of "
            f"{_MAX_READ_ATTEMPTS} attempts"
        )


def _compute_live_masks(matrices: list[ShardVectors]) -> list[Array]:
    names = pa.concat_arrays([matrix.names for matrix in matrices]).dictionary_encode()
    codes, positions = names.indices.to_numpy(), np.arange(len(names))
    last = np.zeros(len(names.dictionary), np.int64)
    np.maximum.at(last, codes, positions)
    return np.split(last[codes] == positions, np.cumsum([len(m.names) for m in matrices])[:-1])
