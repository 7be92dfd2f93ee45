"""Corpus jobs, search and ranking at scale: `python -m latechunk_bench.corpus KIND BUNDLE`."""

import argparse
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import psutil

from latechunk import Client, Embedder, Index
from latechunk.corpus.runner import CorpusConfig, CorpusRunner
from latechunk.corpus.storage.embedded_chunks import DocumentUpdate, EmbeddedChunks
from latechunk.corpus.storage.entries import Provenance, RuleVersions
from latechunk.corpus.storage.index_writer import open_index_writer
from latechunk.corpus.storage.metadata import MetadataValue
from latechunk.corpus.storage.shard import IndexConfig, Origin
from latechunk.frontend.base import BaseEmbedder
from latechunk.server.launcher.launcher import Server
from latechunk.utils.array_types import Array
from latechunk.utils.options import parse_positive_float
from latechunk.utils.system import read_peak_rss, reset_peak_rss
from latechunk_bench.evaluation.ranking import rank_top_k
from latechunk_bench.evaluation.scorers import VectorFile, create_cosine_scorer
from latechunk_bench.performance.workloads import WorkloadGenerator
from latechunk_bench.timing import Timer, measure_seconds

_EMBEDDING_DIM = 1024
_CHUNKS_PER_DOCUMENT = 64
_REPEATS = 3


def measure_throughput(bundle: Path, directory: Path, scale: float) -> Iterator[str]:
    """Compare a complete corpus job with the engine's throughput on texts in memory."""
    generator = WorkloadGenerator.from_bundle(bundle)
    with ExitStack() as stack:
        engine = stack.enter_context(Embedder(bundle))
        server = stack.enter_context(Server(bundle, grpc_port=0, metrics_port=0))
        client = stack.enter_context(Client(server.address))
        for name in ("short", "4x2048"):
            texts = generator.create_workload(name).texts
            texts = texts[: max(int(scale * len(texts)), 1)]
            corpus = _write_corpus(directory / f"{name}.jsonl", texts)
            durations = [
                (
                    measure_seconds(partial(engine.embed_documents, texts)),
                    measure_seconds(
                        partial(_run_job, corpus, directory / f"{name}-{repeat}", engine)
                    ),
                    measure_seconds(
                        partial(_run_job, corpus, directory / f"{name}-{repeat}-served", client)
                    ),
                )
                for repeat in range(_REPEATS)
            ]
            engine_seconds, local_seconds, server_seconds = np.median(durations, axis=0)
            yield (
                f"{name}: {engine_seconds / local_seconds:.1%} in process, "
                f"{engine_seconds / server_seconds:.1%} with a server"
            )


def measure_growth(bundle: Path, directory: Path, scale: float) -> Iterator[str]:
    """Measure the duration of `latechunk embed`, and its peak RSS in each quarter of the run."""
    generator, rng = WorkloadGenerator.from_bundle(bundle), np.random.default_rng(0)
    for document_count, character_count, has_metadata in (
        (1e4 * scale, 100, False),
        (1e5 * scale, 100, False),
        (1e4 * scale, 100, True),
        (1e5 * scale, 100, True),
        (1, 5e6 * scale, False),
        (1, 5e7 * scale, False),
    ):
        texts = (
            generator.generate_prose(int(character_count), rng) for _ in range(int(document_count))
        )
        corpus = _write_corpus(directory / "corpus.jsonl", texts, has_metadata)
        index = directory / f"{document_count}-{character_count}-{has_metadata}"
        arguments = ["embed", corpus, "-o", index, "--model", bundle, "--window", "512"]
        if has_metadata:
            arguments += ["--metadata-columns", *_create_metadata(0)]
        samples = []
        with (
            Timer() as timer,
            psutil.Popen(_build_command(arguments), stdout=subprocess.DEVNULL) as process,
        ):
            while process.poll() is None:
                with suppress(psutil.NoSuchProcess):
                    samples.append(process.memory_info().rss / 1e6)
                time.sleep(0.05)
        if process.returncode:
            raise subprocess.CalledProcessError(process.returncode, "latechunk embed")
        peaks = ", ".join(f"{max(quarter):.0f}" for quarter in np.array_split(samples, 4))
        yield (
            f"{document_count:,.0f} of {character_count:,.0f} characters"
            f"{', with metadata' * has_metadata}: "
            f"{timer.seconds:.1f} s, {peaks} MB"
        )


def measure_search(bundle: Path, directory: Path, scale: float) -> Iterator[str]:
    """Measure search on random int8 vectors. `bundle` must support 1,024 dimensions."""
    os.environ["XDG_CACHE_HOME"] = str(directory / "cache")
    with Embedder(bundle) as model:
        index_config = IndexConfig.from_model(
            model.info, model.info.resolve_params("documents", _EMBEDDING_DIM), "int8"
        )
        boundaries, texts = np.arange(_CHUNKS_PER_DOCUMENT + 1), ["x"] * _CHUNKS_PER_DOCUMENT
        origin = Origin(str(bundle.resolve()), None)
        provenance = Provenance(versions=RuleVersions.from_model(model.info))
        with open_index_writer(
            directory / "index", index_config, origin, model.info.name
        ) as writer:
            for document_index, vectors in enumerate(_iter_random_documents(scale)):
                values = _create_metadata(document_index)
                metadata = {name: MetadataValue(value) for name, value in values.items()}
                update = DocumentUpdate(provenance=provenance, metadata=metadata)
                writer.add_chunks(
                    EmbeddedChunks(
                        str(document_index),
                        "",
                        0,
                        update,
                        texts=texts,
                        boundaries=boundaries,
                        vectors=vectors,
                    )
                )
        index = Index(directory / "index")
        cold_seconds, *warm_seconds = (
            measure_seconds(partial(index.search, model, f"query {n}")) for n in range(6)
        )
        # Every document matches, so that the filter saves no scoring.
        search = partial(index.search, model, "query")
        filtered = partial(search, where={"tags": "all", "year": range(2000, 2027)})
        first_seconds = measure_seconds(filtered)
        pairs = [
            [measure_seconds(f, time.process_time) for f in (filtered, search)] for _ in range(9)
        ]
        filtered_seconds, unfiltered_seconds = np.median(pairs, axis=0)
    memory = psutil.Process().memory_info()
    yield f"First query {cold_seconds:.1f} s, then {np.median(warm_seconds):.2f} s"
    yield (
        f"With a filter {first_seconds:.2f} s, then {filtered_seconds:.3f} s of CPU time, "
        f"against {unfiltered_seconds:.3f} s without"
    )
    yield f"{memory.rss / 1e6:,.0f} MB resident, of which {memory.shared / 1e6:,.0f} mapped"
    command = _build_command(["search", directory / "index", "query"])
    run_command = partial(subprocess.run, command, check=True, capture_output=True)
    command_seconds = np.median([measure_seconds(run_command) for _ in range(_REPEATS)])
    yield f"The command, including startup: {command_seconds:.2f} s"


def measure_ranking(_: Path, directory: Path, scale: float) -> Iterator[str]:
    """Measure the ranking step of `latechunk eval` on 2,000 random queries."""
    queries = np.random.default_rng(1).standard_normal((2000, _EMBEDDING_DIM), np.float32)
    chunk_offsets = np.arange(_count_documents(scale) + 1) * _CHUNKS_PER_DOCUMENT
    with (directory / "vectors").open("w+b") as file:
        vectors = VectorFile(file, _iter_random_documents(scale))
        reset_peak_rss(os.getpid())
        seconds = measure_seconds(
            partial(
                rank_top_k,
                create_cosine_scorer(vectors, queries, _EMBEDDING_DIM, "int8"),
                2000,
                chunk_offsets,
                10,
            )
        )
    peak = read_peak_rss(os.getpid())
    yield f"{chunk_offsets[-1]:,} chunks: {seconds:.0f} s, {peak / 1e6:,.0f} MB"


def _run_job(corpus: Path, index_directory: Path, model: BaseEmbedder) -> None:
    config = CorpusConfig(index_directory, Origin(None, None))
    CorpusRunner([str(corpus)], config, print).run_with_model(model)


def _count_documents(scale: float) -> int:
    return -(-int(2_500_000 * scale) // _CHUNKS_PER_DOCUMENT)


def _iter_random_documents(scale: float) -> Iterator[Array]:
    rng = np.random.default_rng(0)
    for _ in range(_count_documents(scale)):
        yield np.frombuffer(rng.bytes(_CHUNKS_PER_DOCUMENT * _EMBEDDING_DIM), np.int8).reshape(
            -1, _EMBEDDING_DIM
        )


def _create_metadata(number: int) -> dict[str, object]:
    return {
        "tenant": f"tenant-{number % 100}",
        "year": 2000 + number % 27,
        "url": f"https://example.com/documents/{number}",
        "tags": ["all", f"group-{number % 7}"],
    }


def _write_corpus(path: Path, texts: Iterable[str], has_metadata: bool = False) -> Path:
    with path.open("w") as file:
        for number, text in enumerate(texts):
            metadata = _create_metadata(number) if has_metadata else {}
            print(json.dumps({"text": text} | metadata), file=file)
    return path


def _build_command(arguments: Iterable[object]) -> list[str]:
    return [sys.executable, "-m", "latechunk", *map(str, arguments)]


def main() -> None:
    benchmarks: dict[str, Callable[[Path, Path, float], Iterator[str]]] = {
        "throughput": measure_throughput,
        "growth": measure_growth,
        "search": measure_search,
        "ranking": measure_ranking,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=benchmarks)
    parser.add_argument("bundle", type=Path)
    parser.add_argument(
        "--scale",
        type=parse_positive_float,
        default=1,
        help="multiplies the corpus sizes (default: 1)",
    )
    options = parser.parse_args()
    with TemporaryDirectory(prefix="latechunk-bench-") as directory:
        for line in benchmarks[options.kind](options.bundle, Path(directory), options.scale):
            print(line, flush=True)


if __name__ == "__main__":
    main()
