"""The results of a benchmark run, and their JSON format."""

import json
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Self

import numpy as np

from latechunk.errors import LatechunkError
from latechunk.utils.serialization import Key, from_stored, to_stored

LATECHUNK_LOCAL = "latechunk"
LATECHUNK_GRPC = "latechunk-grpc"
LATECHUNK_NAMES = (LATECHUNK_LOCAL, LATECHUNK_GRPC)
ENDPOINT = "endpoint"
FP32_REFERENCE = "transformers-fp32"

BASELINE_MIN_COSINE = 0.99
PERCENTILES = (50, 95, 99)
MIN_SAMPLE_COUNTS = {f"p{p}": math.ceil(math.log(0.05) / math.log(p / 100)) for p in PERCENTILES}
"""With this many samples, one exceeds the true percentile with a probability of 95%."""


def compute_percentiles(seconds: Sequence[float]) -> dict[str, float]:
    """Return the p50, p95 and p99 of `seconds`, or {} if it is empty."""
    return {f"p{p}": float(np.percentile(seconds, p)) for p in PERCENTILES} if seconds else {}


@dataclass
class WorkloadResult:
    """The measurements of one implementation on one workload."""

    workload: Annotated[str, Key("workload")]
    implementation: Annotated[str, Key("contender")]
    token_count: Annotated[int, Key("tokens")]
    chunk_count: Annotated[int, Key("chunks")]
    document_count: Annotated[int, Key("documents")]
    seconds: Annotated[list[float], Key("seconds")] = field(default_factory=list)
    """The duration of the whole workload in each repeat."""
    latency: Annotated[dict[str, float], Key("latency")] = field(default_factory=dict)
    """Percentiles over all requests of all repeats, in seconds."""
    peak_bytes: Annotated[int | None, Key("peak_bytes")] = None
    gpu_bytes: Annotated[int | None, Key("gpu_bytes")] = None
    cosine: Annotated[float | None, Key("cosine")] = None
    """The mean chunk cosine to transformers in fp32."""
    roofline_seconds: Annotated[float | None, Key("limit_seconds")] = None
    note: Annotated[str, Key("note")] = ""
    failure_log: Annotated[str | None, Key("failure_log")] = None
    """The captured stderr of a worker that failed, or `None`."""
    sample_count: Annotated[int | None, Key("samples")] = None
    """The number of requests in `latency`."""

    @property
    def median_seconds(self) -> float:
        return statistics.median(self.seconds)

    @property
    def spread(self) -> float:
        """The range of the durations, relative to their median."""
        return (max(self.seconds) - min(self.seconds)) / self.median_seconds

    @property
    def throughput(self) -> float:
        """Tokens per second, at the median duration."""
        return self.token_count / self.median_seconds

    @property
    def is_accurate(self) -> bool:
        """Whether the cosine meets the threshold. Without a cosine, only int8 is excluded."""
        return (
            "int8" not in self.implementation
            if self.cosine is None
            else self.cosine >= BASELINE_MIN_COSINE
        )


@dataclass
class LoadPoint:
    """One load level: a closed loop of `client_count` clients, or an open loop at `rate`."""

    workload: Annotated[str, Key("workload")]
    client_count: Annotated[int | None, Key("clients")]
    rate: Annotated[float | None, Key("rate")]
    request_count: Annotated[int, Key("requests")]
    error_count: Annotated[int, Key("errors")]
    requests_per_second: Annotated[float, Key("requests_per_second")]
    tokens_per_second: Annotated[float, Key("tokens_per_second")]
    latency: Annotated[dict[str, float], Key("latency")]
    rejected_count: Annotated[int, Key("refusals")] = 0
    """Requests rejected because the server was overloaded. `error_count` excludes them."""
    rejection_latency: Annotated[dict[str, float], Key("refusal_latency")] = field(
        default_factory=dict
    )
    implementation: Annotated[str | None, Key("contender")] = None
    """None in the serving scenarios, which only latechunk's server runs."""

    @property
    def sample_count(self) -> int:
        """The number of requests in `latency`: those that succeeded."""
        return self.request_count - self.error_count - self.rejected_count


@dataclass
class RunInfo:
    """What was run, and against what. Results stored without it have only the defaults."""

    date: Annotated[str | None, Key("date")] = None
    command: Annotated[str | None, Key("command")] = None
    workloads: Annotated[dict[str, str], Key("workloads")] = field(default_factory=dict)
    """A description of each workload."""
    settings: Annotated[dict[str, dict[str, Any]], Key("settings")] = field(default_factory=dict)
    """For each implementation, the settings that it reports."""
    is_client_only: Annotated[bool, Key("client_only")] = False
    """Whether the benchmark's machine only sent requests."""
    max_p99_ms: Annotated[float | None, Key("max_p99_ms")] = None
    corpus_tokens: Annotated[float | None, Key("corpus_tokens")] = None
    deadline_hours: Annotated[float | None, Key("deadline_hours")] = None
    warnings: Annotated[list[str], Key("warnings")] = field(default_factory=list)


@dataclass
class BenchmarkResults:
    machine: Annotated[dict[str, Any], Key("machine")]
    model: Annotated[dict[str, Any], Key("model")]
    rates: Annotated[dict[str, float], Key("rates")] = field(default_factory=dict)
    load_seconds: Annotated[dict[str, float], Key("load_seconds")] = field(default_factory=dict)
    rows: Annotated[list[WorkloadResult], Key("rows")] = field(default_factory=list)
    load_points: Annotated[list[LoadPoint], Key("load")] = field(default_factory=list)
    profile: Annotated[dict[str, dict[str, float]], Key("profile")] = field(default_factory=dict)
    """For each workload, each coarse operator's fraction of the time."""
    metrics: Annotated[dict[str, float | None], Key("findings")] = field(default_factory=dict)
    """Scalar results. Each key includes its unit."""
    run: Annotated[RunInfo, Key("run")] = field(default_factory=RunInfo)

    def list_services(self) -> list[str]:
        """Return latechunk's implementation, over gRPC if measured, and the endpoint's."""
        names = {row.implementation for row in self.rows}
        latechunk_name = LATECHUNK_GRPC if LATECHUNK_GRPC in names else LATECHUNK_LOCAL
        return [name for name in (latechunk_name, ENDPOINT) if name in names]

    def group_load_points(self) -> dict[str, list[LoadPoint]]:
        """Return the points of the load test by implementation, without the serving scenarios."""
        groups: dict[str, list[LoadPoint]] = {}
        for point in self.load_points:
            if point.implementation:
                groups.setdefault(point.implementation, []).append(point)
        return groups

    def get_timed_rows(self, workload: str | None = None) -> list[WorkloadResult]:
        """Return the rows that have timings, for `workload` or for all workloads."""
        return [row for row in self.rows if row.seconds and workload in (None, row.workload)]

    def find_best_baseline(self, workload: str) -> WorkloadResult | None:
        """Return the fastest accurate baseline on `workload`. An endpoint's model may differ."""
        baselines = [
            row
            for row in self.get_timed_rows(workload)
            if row.implementation not in (*LATECHUNK_NAMES, ENDPOINT) and row.is_accurate
        ]
        return max(baselines, key=lambda row: row.throughput, default=None)

    def write(self, path: Path) -> None:
        """Write the results to `path` as JSON."""
        path.write_text(json.dumps(to_stored(self), indent=1) + "\n", encoding="utf-8")

    @classmethod
    def read(cls, path: Path) -> Self:
        """Read the results that `write` stored at `path`."""
        try:
            fields = json.loads(path.read_bytes())
            rows = [from_stored(WorkloadResult, row) for row in fields["rows"]]
            load_points = [from_stored(LoadPoint, point) for point in fields["load"]]
            run = from_stored(RunInfo, fields.get("run", {}))
            return from_stored(cls, fields | {"rows": rows, "load": load_points, "run": run})
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise LatechunkError(
                f"{path} is not a result of `latechunk bench`: {error!r}"
            ) from error
