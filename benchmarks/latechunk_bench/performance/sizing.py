"""Derive each implementation's sustained rate and replica count from a run's measurements."""

import math

from latechunk_bench.performance.config import BenchmarkConfig
from latechunk_bench.performance.load_generator import find_max_rate
from latechunk_bench.performance.results import ENDPOINT, BenchmarkResults


def compute_sizing_metrics(
    results: BenchmarkResults, config: BenchmarkConfig
) -> dict[str, float | None]:
    """Return the metrics for `config.p99` and `config.corpus_tokens`."""
    metrics: dict[str, float | None] = {}

    def add_metric(implementation: str, key: str, value: float | None) -> None:
        metrics[f"{key} ({ENDPOINT})" if implementation == ENDPOINT else key] = value

    if config.p99:
        key = f"Highest rate with p99 under {config.p99:g} ms, requests a second"
        for name, points in results.group_load_points().items():
            add_metric(name, key, find_max_rate(points, config.p99 / 1000))
    if token_count := config.corpus_tokens:
        for name, hours in estimate_corpus_hours(results, token_count).items():
            add_metric(name, f"Hours for {token_count:,.0f} tokens on one replica", hours)
            replica_count = count_replicas(hours, config.hours)
            add_metric(name, f"Replicas to finish in {config.hours:g} hours", replica_count)
    return metrics


def select_corpus_workloads(results: BenchmarkResults) -> dict[str, list[str]]:
    """Return the workloads that stand for the corpus, for each implementation that ran them all.

    They are the user's files, or else the document workloads. If latechunk and an endpoint have
    some in common, both use only those, because throughput depends on the length.
    """
    has_files = any(row.workload == "files" for row in results.rows)
    timed_workloads = {
        name: workloads
        for name in results.list_services()
        if (
            workloads := [
                row.workload
                for row in results.get_timed_rows("files" if has_files else None)
                if row.implementation == name and row.workload != "query"
            ]
        )
    }
    return {
        name: [w for w in workloads if all(w in others for others in timed_workloads.values())]
        or workloads
        for name, workloads in timed_workloads.items()
    }


def estimate_corpus_hours(results: BenchmarkResults, token_count: float) -> dict[str, float]:
    """Return the hours that one replica of each implementation takes for `token_count` tokens."""
    hours = {}
    for name, workloads in select_corpus_workloads(results).items():
        rows = [row for row in results.get_timed_rows() if row.implementation == name]
        rows = [row for row in rows if row.workload in workloads]
        seconds = sum(row.median_seconds for row in rows)
        hours[name] = token_count * seconds / sum(row.token_count for row in rows) / 3600
    return hours


def count_replicas(replica_hours: float, deadline_hours: float) -> int:
    """Return the replica count that completes `replica_hours` of work within `deadline_hours`."""
    return math.ceil(replica_hours / deadline_hours)
