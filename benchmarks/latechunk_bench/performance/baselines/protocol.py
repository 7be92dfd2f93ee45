"""The interfaces between the benchmark, its workers and the implementations that they time."""

from typing import Any, NamedTuple, Protocol

BenchmarkRequest = dict[str, Any]
"""Has `task`, `window`, `texts`, and the tokenized `sequences`, each with `ids` and `spans`."""


class Implementation(Protocol):
    def prepare(self, requests: list[BenchmarkRequest]) -> list[Any]:
        """Do the untimed setup, such as batch size tuning, and return `requests` for `embed`."""

    def embed(self, prepared: Any) -> Any:
        """Return the chunk vectors of one `prepared` request, in order."""


class WorkerError(Exception):
    """A worker failed to load or run. `log` is its captured stderr."""

    def __init__(self, message: str, log: str) -> None:
        super().__init__(message)
        self.log = log


class WorkerResult(NamedTuple):
    seconds: list[float]
    """The latency of each request."""
    peak_bytes: int | None
    gpu_bytes: int | None
    vectors: Any
    token_count: int | None = None
    """The implementation's own count, if it tokenizes independently of latechunk."""


class WorkloadSkipped(Exception):
    """The implementation cannot embed a workload whole. The message is the reason."""


class Worker(Protocol):
    name: str

    def run(self, requests: list[BenchmarkRequest]) -> WorkerResult:
        """Time `requests` once, or raise `WorkerError` or `WorkloadSkipped`."""
