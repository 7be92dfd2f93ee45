"""The cost of Triton and the proxy: `python -m latechunk_bench.proxy overhead|capacity BUNDLE`."""

import argparse
import queue
import statistics
import tempfile
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from importlib import resources
from itertools import cycle
from pathlib import Path

import numpy as np
from tritonclient.grpc import InferenceServerClient, InferInput

from latechunk import Client, Embedder
from latechunk.engines.base import get_default_token_budget
from latechunk.errors import LatechunkError
from latechunk.frontend.base import BaseEmbedder
from latechunk.protocol import MODEL_NAME, PACKED
from latechunk.server.config import ServerConfig
from latechunk.server.launcher.launcher import Server
from latechunk.server.repository import link_bundle
from latechunk.utils.array_types import Array
from latechunk.utils.options import parse_positive_float, parse_positive_int
from latechunk_bench.performance.null_engine import NULL_ENGINE_COMMAND
from latechunk_bench.performance.workloads import WorkloadGenerator
from latechunk_bench.timing import Timer

_ECHO_CONFIG = """backend: "python"
instance_group [{ kind: KIND_CPU, count: 1 }]
input [{ name: "texts", data_type: TYPE_STRING, dims: [-1] }]
output [{ name: "echo", data_type: TYPE_STRING, dims: [-1] }]
"""
_CONCURRENCIES = (1, 16, 64)
_QUERIES_PER_ROUND = 40

create_server = partial(Server, grpc_port=0, metrics_port=0)


def measure_overhead(bundle: Path, rounds: int, _: float) -> Iterator[str]:
    """Alternate requests between `Embedder` and `Client`, which must return identical vectors."""
    generator = WorkloadGenerator.from_bundle(bundle)
    with (
        Embedder(bundle) as embedder,
        create_server(bundle) as server,
        Client(server.address) as client,
    ):

        def compare_latencies(
            embed: Callable[[BaseEmbedder], Array], repeats: int
        ) -> tuple[float, float]:
            """Return the median seconds of `embed` in process, and over gRPC."""
            seconds: dict[BaseEmbedder, list[float]] = {embedder: [], client: []}
            for repeat in range(repeats):
                vectors = []
                for model in (embedder, client) if repeat % 2 else (client, embedder):
                    with Timer() as timer:
                        vectors.append(embed(model))
                    seconds[model].append(timer.seconds)
                if not np.array_equal(vectors[0], vectors[1]):
                    raise LatechunkError("the vectors over gRPC differ from those in process")
            return statistics.median(seconds[embedder]), statistics.median(seconds[client])

        query = generator.create_workload("query").texts[0]
        local_seconds, remote_seconds = compare_latencies(
            lambda model: model.embed_queries([query]), rounds * _QUERIES_PER_ROUND
        )
        yield (
            f"A lone query: {1000 * local_seconds:.2f} ms in process, "
            f"{1000 * remote_seconds:.2f} ms over gRPC "
            f"({1000 * (remote_seconds - local_seconds):+.2f} ms)"
        )
        for name in ("2048", "short"):
            texts = generator.create_workload(name).texts
            local_seconds, remote_seconds = compare_latencies(
                partial(_embed_documents, texts, generator.window), rounds
            )
            ratio = local_seconds / remote_seconds
            yield f"Workload {name}: gRPC has {ratio:.1%} of the in-process throughput"


def measure_capacity(bundle: Path, rounds: int, seconds: float) -> Iterator[str]:
    """Load one Triton that serves an echo model, and latechunk with a null engine."""
    generator = WorkloadGenerator.from_bundle(bundle)
    query = generator.create_workload("query").texts[0]
    with tempfile.TemporaryDirectory(prefix="latechunk-bench-") as directory:
        _write_repository(Path(directory), bundle)
        with (
            create_server(
                directory, engine_command=NULL_ENGINE_COMMAND, other_models=["echo"]
            ) as server,
            InferenceServerClient(server.address) as triton,
            Client(server.address, retry_seconds=0) as client,
        ):
            for concurrency in _CONCURRENCIES:
                measure_rate = partial(_measure_query_rate, triton, query, concurrency, seconds)
                samples = [
                    [
                        measure_rate("echo", False),
                        measure_rate(MODEL_NAME, True),
                        measure_rate(MODEL_NAME, False),
                    ]
                    for _ in range(rounds)
                ]
                echo_rate, replay_rate, rate = np.median(samples, axis=0)
                yield (
                    f"Single queries a second, {concurrency} in flight: echo {echo_rate:,.0f}; "
                    f"cached response {replay_rate:,.0f} ({replay_rate / echo_rate:.1%}); "
                    f"null graph {rate:,.0f} ({rate / echo_rate:.1%})"
                )
            for name, window in (("16x2048", None), ("16x2048", generator.window), ("short", None)):
                texts = generator.create_workload(name).texts
                token_rate = statistics.median(
                    _measure_token_rate(client, texts, window, seconds) for _ in range(rounds)
                )
                window = window or client.info.window
                yield f"Workload {name}, window {window:,}: {token_rate:,.0f} tokens a second"


def _embed_documents(texts: Sequence[str], window: int, model: BaseEmbedder) -> Array:
    return np.concatenate(
        [document.vectors for document in model.embed_documents(texts, window=window)]
    )


def _write_repository(repository: Path, bundle: Path) -> None:
    link_bundle(bundle, repository, ServerConfig(token_budget=get_default_token_budget("cuda:0")))
    (repository / "echo/1").mkdir(parents=True)
    (repository / "echo/config.pbtxt").write_text(_ECHO_CONFIG)
    source = resources.files("latechunk_bench.performance").joinpath("echo_model.py")
    (repository / "echo/1/model.py").write_bytes(source.read_bytes())


def _measure_query_rate(
    triton: InferenceServerClient,
    query: str,
    concurrency: int,
    seconds: float,
    model_name: str,
    replay: bool,
) -> float:
    """Return the requests per second of a closed loop. Every model gets the same request."""
    texts = InferInput("texts", [1], "BYTES").set_data_from_numpy(np.array([query], object))
    errors: queue.SimpleQueue[Exception | None] = queue.SimpleQueue()
    timer, sent_count, completed_count = Timer(), 0, 0
    while (is_sending := timer.elapsed_seconds < seconds) or completed_count < sent_count:
        if is_sending and sent_count - completed_count < concurrency:
            triton.async_infer(
                model_name,
                [texts],
                lambda result, error: errors.put(error),
                parameters={"task": "queries", PACKED: True, "replay": replay},
            )
            sent_count += 1
        elif error := errors.get():
            raise LatechunkError(f"a request to the model {model_name} failed: {error}")
        else:
            completed_count += 1
    return completed_count / timer.elapsed_seconds


def _measure_token_rate(
    client: Client, texts: Sequence[str], window: int | None, seconds: float
) -> float:
    """Return the tokens per second of one stream of raw texts. Window overlap counts once."""
    timer = Timer()

    def iter_texts() -> Iterator[str]:
        for text in cycle(texts):
            yield text
            if timer.elapsed_seconds > seconds:
                return

    token_count = sum(document.tokens for document in client.stream(iter_texts(), window=window))
    return token_count / timer.elapsed_seconds


def main(arguments: Sequence[str] | None = None) -> None:
    benchmarks = {"overhead": measure_overhead, "capacity": measure_capacity}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=benchmarks)
    parser.add_argument("bundle", type=Path)
    parser.add_argument(
        "--rounds",
        type=parse_positive_int,
        default=5,
        help="report the median of this many rounds (default: 5)",
    )
    parser.add_argument(
        "--seconds",
        type=parse_positive_float,
        default=1,
        help="the duration of a capacity round (default: 1)",
    )
    options = parser.parse_args(arguments)
    for line in benchmarks[options.kind](options.bundle, options.rounds, options.seconds):
        print(line, flush=True)


if __name__ == "__main__":
    main()
