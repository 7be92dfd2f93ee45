"""Find the regressions between two benchmark runs that exceed the noise thresholds."""

import math
from collections.abc import Iterator

from latechunk.errors import LatechunkError
from latechunk_bench.performance.results import (
    ENDPOINT,
    LATECHUNK_NAMES,
    BenchmarkResults,
    WorkloadResult,
)

_MIN_TIME_THRESHOLD = 0.05
_MEMORY_THRESHOLD = 0.10
_MEMORY_THRESHOLD_BYTES = 50e6
_COSINE_THRESHOLD = 0.0005


def find_regressions(old: BenchmarkResults, new: BenchmarkResults) -> list[str]:
    """Return a description of each regression from `old` to `new`.

    Raises:
        LatechunkError: The runs differ in hardware or model, or share no workload.
    """
    for name in ("cpu", "features", "threads", "gpus"):
        if (old_value := old.machine.get(name)) != (new_value := new.machine.get(name)):
            raise LatechunkError(
                f"the runs cannot be compared: {name} was {old_value}, and is {new_value}"
            )
    if (old_value := old.model["fingerprint"]) != (new_value := new.model["fingerprint"]):
        raise LatechunkError(
            f"the runs cannot be compared: the fingerprint was {old_value}, and is {new_value}"
        )
    old_rows = {
        (row.workload, row.implementation, row.token_count): row for row in old.get_timed_rows()
    }
    # Beside latechunk, an endpoint is a baseline, whose regressions do not count.
    names = [ENDPOINT] if new.list_services() == [ENDPOINT] else LATECHUNK_NAMES
    pairs = [
        (old_rows[key], row)
        for row in new.get_timed_rows()
        if row.implementation in names
        and (key := (row.workload, row.implementation, row.token_count)) in old_rows
    ]
    if not pairs:
        raise LatechunkError("the runs cannot be compared: they have no workload in common")
    return [
        f"{new_row.implementation} on {new_row.workload}: {description}"
        for old_row, new_row in pairs
        for description in _compare_rows(old_row, new_row)
    ]


def _compare_rows(old: WorkloadResult, new: WorkloadResult) -> Iterator[str]:
    threshold = max(_MIN_TIME_THRESHOLD, (old.spread + new.spread) / 2)
    if new.median_seconds > old.median_seconds * (1 + threshold):
        change = f"{new.throughput:,.0f} tokens/s, down from {old.throughput:,.0f}"
        yield f"{change} (threshold {threshold:.0%})"
    memory = {"MB": (old.peak_bytes, new.peak_bytes), "GPU MB": (old.gpu_bytes, new.gpu_bytes)}
    for unit, (old_value, new_value) in memory.items():
        if (
            old_value
            and new_value
            and new_value > old_value + max(old_value * _MEMORY_THRESHOLD, _MEMORY_THRESHOLD_BYTES)
        ):
            yield f"{new_value / 1e6:,.0f} {unit}, up from {old_value / 1e6:,.0f}"
    if old.cosine is None or new.cosine is None:
        return
    if math.isnan(new.cosine) or new.cosine < old.cosine - _COSINE_THRESHOLD:
        yield f"cosine {new.cosine:.5f}, down from {old.cosine:.5f}"
