"""Time workers on one workload, interleaved so that machine noise affects them equally."""

import sys
from collections.abc import Sequence
from dataclasses import replace

from tqdm import tqdm

from latechunk.core.vectors import compute_cosines
from latechunk.errors import LatechunkError
from latechunk.utils.array_types import Array
from latechunk.utils.progress import track_progress
from latechunk_bench.performance.baselines.protocol import (
    BenchmarkRequest,
    Worker,
    WorkerError,
    WorkloadSkipped,
)
from latechunk_bench.performance.results import (
    FP32_REFERENCE,
    LATECHUNK_NAMES,
    WorkloadResult,
    compute_percentiles,
)


class WorkloadTimer:
    """Runs each of `workers` up to `repeats` times per workload.

    A baseline is not repeated after it has spent `time_budget` seconds on a workload.
    """

    def __init__(self, workers: Sequence[Worker], repeats: int, time_budget: float) -> None:
        self._workers = workers
        self._repeats = repeats
        self._time_budget = time_budget
        self._max_throughputs: dict[str, float] = {}

    def time_requests(
        self, template: WorkloadResult, requests: list[BenchmarkRequest]
    ) -> list[WorkloadResult]:
        """Time `requests`, and return a filled copy of the row `template` for each worker.

        If its `token_count` is 0, each worker's own count is used.
        """
        rows = {
            worker.name: replace(template, implementation=worker.name, seconds=[])
            for worker in self._workers
        }
        latencies: dict[str, list[float]] = {name: [] for name in rows}
        vectors: dict[str, Array] = {}
        for worker in track_progress(
            [*self._workers] * self._repeats, template.workload, unit="run"
        ):
            name, row = worker.name, rows[worker.name]
            is_latechunk = name in LATECHUNK_NAMES
            if row.note or not (is_latechunk or self._check_time_budget(row)):
                continue
            try:
                seconds, peak_bytes, row.gpu_bytes, vectors[name], token_count = worker.run(
                    requests
                )
            except WorkloadSkipped as error:
                row.note = f"not timed: {error}"
                continue
            except WorkerError as error:
                tqdm.write(error.log, sys.stderr, end="")
                if is_latechunk:
                    raise LatechunkError(f"{name} failed on {row.workload}: {error}") from error
                row.note, row.failure_log = f"failed: {error}", error.log
                continue
            row.token_count = row.token_count or token_count or 0
            row.seconds.append(sum(seconds))
            row.peak_bytes = peak_bytes and max(peak_bytes, row.peak_bytes or 0)
            latencies[name] += seconds
            row.latency = compute_percentiles(latencies[name])
            row.sample_count = len(latencies[name])
            self._max_throughputs[name] = max(row.throughput, self._max_throughputs.get(name, 0))

        for name, actual in vectors.items():
            if FP32_REFERENCE in vectors and actual.shape == vectors[FP32_REFERENCE].shape:
                rows[name].cosine = float(compute_cosines(actual, vectors[FP32_REFERENCE]).mean())
        return list(rows.values())

    def _check_time_budget(self, row: WorkloadResult) -> bool:
        """Return whether to run the baseline of `row`. Set its note if it would take too long."""
        throughput = self._max_throughputs.get(row.implementation)
        if (
            throughput
            and row.implementation != FP32_REFERENCE
            and row.token_count / throughput > 2 * self._time_budget
        ):
            row.note = f"skipped: its maximum throughput so far is {throughput:,.0f} tokens/s"
        return not row.note and sum(row.seconds) < self._time_budget
