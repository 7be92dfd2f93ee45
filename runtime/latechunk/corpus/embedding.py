"""Embed records as index rows, in the job's process or in a Ray worker."""

from collections import deque
from collections.abc import Iterable, Iterator
from itertools import pairwise

import numpy as np

from latechunk.corpus.readers.records import Record
from latechunk.corpus.storage.embedded_chunks import DocumentUpdate, EmbeddedChunks
from latechunk.corpus.storage.shard import IndexConfig
from latechunk.errors import LatechunkError
from latechunk.frontend.base import BaseEmbedder, iter_results
from latechunk.frontend.outputs import PartialEmbedding, SectionCollector

PendingRecord = tuple[Record, DocumentUpdate]


def embed_records(
    records: Iterable[PendingRecord], model: BaseEmbedder, settings: IndexConfig
) -> Iterator[EmbeddedChunks]:
    """Embed `records` with `model` and the index's `settings`, lazily and in order.

    A record that fails yields an `EmbeddedChunks` with its `error` set.
    """
    in_flight: deque[PendingRecord] = deque()

    def iter_contents() -> Iterator[str | list[str]]:
        for record, update in records:
            in_flight.append((record, update))
            yield record.content

    batcher = model.create_batcher(
        SectionCollector("documents", settings.dtype, on_error="yield"),
        dimensions=settings.dimensions,
        window=settings.window,
        chunk_size=settings.chunk_size,
    )
    text, start = "", 0
    for result in iter_results(iter_contents(), batcher):
        is_last = not isinstance(result, PartialEmbedding)
        record, update = in_flight.popleft() if is_last else in_flight[0]
        if isinstance(result, LatechunkError):
            yield EmbeddedChunks(
                record.name,
                record.digest,
                0,
                update,
                error=f"{record.source_location}: {result.reason}",
            )
            start = 0
            continue
        if not start:
            text = record.content if isinstance(record.content, str) else "".join(record.content)
        boundaries = [start, *(start + end for _, end in result.spans)]
        yield EmbeddedChunks(
            record.name,
            record.digest,
            byte_count=record.byte_count * (boundaries[-1] - start) // max(len(text), 1),
            update=update,
            is_last=is_last,
            token_count=result.tokens,
            texts=[text[a:b] for a, b in pairwise(boundaries)],
            boundaries=np.array(boundaries, np.int64),
            vectors=result.vectors,
        )
        start = 0 if is_last else boundaries[-1]
