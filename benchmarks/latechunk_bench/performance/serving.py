"""Serving scenarios: many small requests, queries behind documents, and overload."""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import cycle

import numpy as np
import psutil

from latechunk import Client
from latechunk.utils.progress import track_progress
from latechunk_bench.performance import load_generator
from latechunk_bench.performance.results import MIN_SAMPLE_COUNTS, LoadPoint
from latechunk_bench.performance.workloads import WorkloadGenerator
from latechunk_bench.timing import Timer, measure_min_seconds, measure_seconds

_CLIENT_COUNT = 32
_BACKLOG_TOKENS = 2000
_BACKLOG_DOCUMENTS = 12
_QUERIES_PER_DOCUMENT = 8
_QUERY_THREADS = 64
_OVERLOAD_FACTOR = 10
_OVERLOAD_TOKENS = 512


class ServingScenarios:
    """Runs scenarios through `client`. Each adds to `load_points`, `metrics` and `warnings`."""

    def __init__(self, generator: WorkloadGenerator, client: Client) -> None:
        self.load_points: list[LoadPoint] = []
        self.metrics: dict[str, float] = {}
        self.warnings: list[str] = []
        self._generator, self._client = generator, client
        self._embed_documents = partial(client.embed_documents, window=generator.window)

    def run_all(self, overload_seconds: float, pids: list[int]) -> None:
        """Run every scenario. The arguments are those of `run_overload`."""
        scenarios: list[Callable[[], None]] = [
            partial(self.run_small_requests, overload_seconds / 6),
            self.run_queries_behind_documents,
            partial(self.run_overload, overload_seconds, pids),
        ]
        for run_scenario in track_progress(scenarios, "Serving", unit="scenario"):
            run_scenario()

    def run_small_requests(self, seconds: float) -> None:
        """Compare concurrent single-text requests for `seconds` with one batched request."""
        workload = self._generator.create_workload("short")
        with Timer() as timer:
            token_count = sum(document.tokens for document in self._embed_documents(workload.texts))
        batched_throughput = token_count / timer.seconds
        self.load_points.append(
            load_generator.run_closed_loop(
                "short", self._create_sender(workload.texts), _CLIENT_COUNT, seconds
            )
        )
        key = f"{_CLIENT_COUNT} callers of single short texts, % of one packed call's throughput"
        self.metrics[key] = 100 * self.load_points[-1].tokens_per_second / batched_throughput

    def run_queries_behind_documents(self) -> None:
        """Measure the latency of queries with Poisson arrivals during a backlog of documents."""
        [text] = self._generator.create_workload(str(_BACKLOG_TOKENS)).texts
        document_seconds = measure_min_seconds(lambda: self._embed_documents([text]), 3)
        queries = cycle(self._generator.create_workload("query").texts)
        rng = np.random.default_rng(0)

        def time_query() -> float:
            return measure_seconds(lambda: self._client.embed_queries([next(queries)]))

        latencies = []
        with ThreadPoolExecutor(_QUERY_THREADS + 1) as pool:
            backlog = pool.submit(self._embed_documents, [text] * _BACKLOG_DOCUMENTS)
            while not backlog.done():
                latencies.append(pool.submit(time_query))
                time.sleep(rng.exponential(document_seconds / _QUERIES_PER_DOCUMENT))
        backlog.result()
        self._check_sample_count("queries behind a backlog", len(latencies))
        p99 = float(np.percentile([latency.result() for latency in latencies], 99))
        self.metrics |= {
            f"One {_BACKLOG_TOKENS:,}-token document, ms": 1000 * document_seconds,
            "Queries behind a backlog of them": len(latencies),
            "Their p99, in times of one such document": p99 / document_seconds,
        }

    def run_overload(self, seconds: float, pids: list[int]) -> None:
        """Send ten times the server's capacity for `seconds`, and sample the RSS of `pids`."""
        workload = self._generator.create_workload(str(_OVERLOAD_TOKENS))
        send_request = self._create_sender(workload.texts)
        saturated = load_generator.run_closed_loop(
            workload.name, send_request, 4 * self._client.get_max_in_flight(), seconds / 12
        )
        with ThreadPoolExecutor(1) as pool:
            rss_samples = pool.submit(list, _sample_rss(pids, seconds))
            point = load_generator.run_open_loop(
                workload.name,
                send_request,
                _OVERLOAD_FACTOR * saturated.requests_per_second,
                seconds,
            )
        self.load_points += [saturated, point]
        key = f"At {_OVERLOAD_FACTOR} times capacity"
        goodput_percent = 100 * point.tokens_per_second / saturated.tokens_per_second
        self.metrics[f"{key}, useful throughput, % of capacity"] = goodput_percent
        if point.rejection_latency:
            self._check_sample_count("rejected requests", point.rejected_count)
            self.metrics[f"{key}, p99 of a refusal, ms"] = 1000 * point.rejection_latency["p99"]
        for quarter, rss_bytes in enumerate(rss_samples.result() if pids else [], 1):
            self.metrics[f"{key}, resident after quarter {quarter}, MB"] = rss_bytes / 1e6

    def _check_sample_count(self, subject: str, sample_count: int) -> None:
        if sample_count < (min_count := MIN_SAMPLE_COUNTS["p99"]):
            self.warnings.append(
                f"the p99 of {subject} has {sample_count} samples, and the minimum is {min_count}"
            )

    def _create_sender(self, texts: list[str]) -> load_generator.SendRequest:
        return lambda index: self._embed_documents([texts[index % len(texts)]])[0].tokens


def _sample_rss(pids: list[int], seconds: float) -> Iterator[int]:
    for _ in range(4):
        time.sleep(seconds / 4)
        yield sum(psutil.Process(pid).memory_info().rss for pid in pids)
