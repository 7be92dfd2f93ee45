"""The adapters' throughput against `Client`: `python -m latechunk_bench.frameworks BUNDLE`."""

import argparse
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from latechunk import Client, LatechunkError
from latechunk.errors import require_extra
from latechunk.server.launcher.launcher import Server
from latechunk.utils.options import parse_positive_int
from latechunk_bench.performance.workloads import WorkloadGenerator
from latechunk_bench.timing import Timer

with require_extra("langchain,llama-index"):
    from langchain_core.documents import Document
    from langchain_core.vectorstores import InMemoryVectorStore
    from llama_index.core.schema import NodeRelationship, RelatedNodeInfo, TextNode

    from latechunk.integrations.langchain import LatechunkEmbeddings
    from latechunk.integrations.llama_index import LatechunkEmbedding

_BASELINE = "Client.embed_documents"
_CHUNKS_PER_DOCUMENT = 8
_MIN_CHUNK_CHARACTERS = 150


def compare_adapters(client: Client, document_count: int, rounds: int) -> Iterator[str]:
    """Time each adapter and `client` in turn. All must return identical vectors."""
    generator, rng = WorkloadGenerator(lambda _, text: len(text), 0), np.random.default_rng(0)
    documents = [
        [
            generator.generate_prose(_MIN_CHUNK_CHARACTERS, rng).strip()
            for _ in range(_CHUNKS_PER_DOCUMENT)
        ]
        for _ in range(document_count)
    ]
    candidates = _create_candidates(client, documents)
    expected = np.array(candidates[_BASELINE]())  # also the warm-up
    names = list(candidates)
    wall_seconds: dict[str, list[float]] = {name: [] for name in names}
    cpu_seconds: dict[str, list[float]] = {name: [] for name in names}
    for round_index in range(rounds):
        offset = round_index % len(names)
        for name in names[offset:] + names[:offset]:
            with Timer() as wall_timer, Timer(time.process_time) as cpu_timer:
                vectors = candidates[name]()
            if not np.array_equal(vectors, expected):
                raise LatechunkError(f"the vectors of {name} differ from those of {_BASELINE}")
            del vectors
            wall_seconds[name].append(wall_timer.seconds)
            cpu_seconds[name].append(cpu_timer.seconds)
    for name in names:
        ratios = np.divide(wall_seconds[_BASELINE], wall_seconds[name])
        yield (
            f"{name}: {len(expected) / statistics.median(wall_seconds[name]):,.1f} chunks a "
            f"second, {np.median(ratios):.1%} of the baseline in the same round "
            f"({ratios.min():.0%} to {ratios.max():.0%}), "
            f"{1e6 * statistics.median(cpu_seconds[name]) / len(expected):,.0f} µs of client CPU "
            "time a chunk"
        )


def _create_candidates(
    client: Client, documents: list[list[str]]
) -> dict[str, Callable[[], list[Any]]]:
    """Return functions that embed `documents`, and return a vector for each chunk."""
    sourced_texts = [(str(index), text) for index, texts in enumerate(documents) for text in texts]
    chunks = [Document(text, metadata={"source": source}) for source, text in sourced_texts]
    nodes = [
        TextNode(
            text=text, relationships={NodeRelationship.SOURCE: RelatedNodeInfo(node_id=source)}
        )
        for source, text in sourced_texts
    ]
    embeddings, embed_model = LatechunkEmbeddings(client), LatechunkEmbedding(client)

    def write_store() -> list[Any]:
        store = InMemoryVectorStore(embeddings)
        return [store.store[key]["vector"] for key in embeddings.add_documents(store, chunks)]

    return {
        _BASELINE: lambda: [
            vector for result in client.embed_documents(documents) for vector in result.vectors
        ],
        "LangChain add_documents": write_store,
        "LlamaIndex transformation": lambda: [node.embedding for node in embed_model(nodes)],
    }


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", type=Path)
    parser.add_argument(
        "--documents",
        type=parse_positive_int,
        default=4,
        help=f"the number of documents, each of {_CHUNKS_PER_DOCUMENT} chunks (default: 4)",
    )
    parser.add_argument(
        "--rounds",
        type=parse_positive_int,
        default=15,
        help="report the median of this many rounds (default: 15)",
    )
    options = parser.parse_args(arguments)
    server = Server(options.bundle, grpc_port=0, metrics_port=0)
    with server, Client(server.address) as client:
        for line in compare_adapters(client, options.documents, options.rounds):
            print(line, flush=True)


if __name__ == "__main__":
    main()
