"""An engine's Prometheus metrics, which the proxy publishes through Triton."""

import math
import threading
import time
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import accumulate

from latechunk.core.context import RequestContext
from latechunk.core.requests import TASKS, Task
from latechunk.engines import cuda_device
from latechunk.errors import LatechunkError
from latechunk.scheduler.scheduler import Scheduler
from latechunk.server.access_log import STATUSES, CompletedRequest, Status
from latechunk.server.auth import KeyStore
from latechunk.server.backend.admission import AdmissionController
from latechunk_proxy.channel import MetricUpdate

COUNTERS = {
    "tokens": "Tokens computed",
    "chunks": "Vectors returned",
    "sequences": "Windows and queries computed",
    "batches": "Batches computed",
    "batch_fill": "Each batch's fraction of the token budget, summed",
    "requests": "Requests completed with vectors",
    "refusals": "Requests rejected because the queue was full",
    "failures": "Requests and documents that ended in any other error",
    "dropped": "Windows and queries dropped after a cancellation or timeout",
    "queue_seconds": "Time that windows and queries spent queued",
    "tokenize_seconds": "Time spent chunking and tokenizing",
    "compute_seconds": "Time that engines spent on batches",
}

_LATENCY_BOUNDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300, math.inf)
_BUCKET_LABELS = [*map(str, _LATENCY_BOUNDS[:-1]), "+Inf"]
_UNKNOWN_TASK = "unknown"
_SLOW_INTERVAL_SECONDS = 2  # each changed series costs the proxy a round trip to Triton


class _Histogram:
    """Triton's own histograms cost a round trip between processes for each observation."""

    def __init__(self) -> None:
        self._bucket_counts, self._total_seconds = [0] * len(_LATENCY_BOUNDS), 0.0

    def add_sample(self, seconds: float) -> None:
        self._bucket_counts[bisect_left(_LATENCY_BOUNDS, seconds)] += 1
        self._total_seconds += seconds

    def read_samples(self, name: str, description: str, task: Task) -> Iterator[MetricUpdate]:
        """Updates are applied one by one, so the highest bucket is first to keep them monotonic."""
        counts, labels = list(accumulate(self._bucket_counts)), {"task": str(task)}
        yield f"{name}_count", description, "COUNTER", labels, counts[-1]
        for bound, count in zip(_BUCKET_LABELS[::-1], counts[::-1], strict=True):
            yield f"{name}_bucket", description, "COUNTER", labels | {"le": bound}, count
        yield f"{name}_sum", description, "COUNTER", labels, self._total_seconds


class MetricCollector:
    """Counts the requests to `version` of `model`, and returns the metrics that have changed."""

    def __init__(
        self,
        model: str,
        version: str,
        scheduler: Scheduler,
        admission: AdmissionController,
        key_store: KeyStore,
    ) -> None:
        self._model, self._version = model, version
        self._scheduler, self._admission, self._key_store = scheduler, admission, key_store
        self._lock = threading.Lock()
        self._response_counts: Counter[tuple[str, Status]] = Counter()
        self._key_counts: Counter[tuple[str, str]] = Counter()
        self._latencies = {task: _Histogram() for task in TASKS}
        self._queue_times = {task: _Histogram() for task in TASKS}
        self._next_slow_time = -math.inf
        self._previous_values: dict[tuple[str, ...], float] = {}

    def add_requests(self, requests: Iterable[CompletedRequest]) -> None:
        with self._lock:
            for request in requests:
                self._add_request(*request[:4])

    def _add_request(
        self, context: RequestContext, task: Task | None, status: Status, seconds: float
    ) -> None:
        self._response_counts[task or _UNKNOWN_TASK, status] += 1
        if key_name := context.key_name:
            self._key_counts[key_name, "requests"] += 1
            self._key_counts[key_name, "tokens"] += context.token_count
            if status == "rate_limited":
                self._key_counts[key_name, "rate_limited"] += 1
        if task and status in ("ok", "partial"):
            self._latencies[task].add_sample(seconds)
            self._queue_times[task].add_sample(context.queue_seconds)

    def collect(self) -> list[MetricUpdate]:
        """Return the updates since the last call. The first call returns every metric."""
        samples = list(self._read_engine_samples())
        with self._lock:
            samples += self._read_request_samples()
        if (now := time.monotonic()) >= self._next_slow_time:
            self._next_slow_time = now + _SLOW_INTERVAL_SECONDS
            with self._lock:
                samples += [*self._read_queue_samples(), *self._read_key_samples()]
            samples += self._read_gpu_samples()
        updates: list[MetricUpdate] = []
        for name, description, kind, labels, value in samples:
            previous = self._previous_values.get(series := (name, *labels.values()))
            if value != previous:
                self._previous_values[series] = value
                change = value - previous if previous and kind == "COUNTER" else value
                labels = labels | {"model": self._model}
                updates.append((f"latechunk_{name}", description, kind, labels, float(change)))
        return updates

    def _read_request_samples(self) -> Iterator[MetricUpdate]:
        # Each series starts at 0, since `rate` misses the increase that creates one.
        series = [(task, status) for task in TASKS for status in STATUSES]
        for task_label, status in dict.fromkeys([*series, *self._response_counts]):
            labels = {"task": task_label, "status": status}
            count = self._response_counts[task_label, status]
            yield "responses_total", "Responses by status", "COUNTER", labels, count
        for task in TASKS:
            yield from self._latencies[task].read_samples(
                "request_seconds", "Latency of requests that returned vectors", task
            )

    def _read_queue_samples(self) -> Iterator[MetricUpdate]:
        for task in TASKS:
            yield from self._queue_times[task].read_samples(
                "request_queue_seconds", "Queue time of requests that returned vectors", task
            )

    def _read_key_samples(self) -> Iterator[MetricUpdate]:
        for key_name in sorted(
            self._key_store.list_names() | {name for name, _ in self._key_counts}
        ):
            for name, description in (
                ("requests", "Requests by API key"),
                ("rate_limited", "Requests rejected by the API key's rate limit"),
                ("tokens", "Tokens computed by API key"),
            ):
                count = self._key_counts[key_name, name]
                yield f"key_{name}_total", description, "COUNTER", {"key": key_name}, count

    def _read_engine_samples(self) -> Iterator[MetricUpdate]:
        # The proxy zeroes every gauge while there is no engine.
        yield "engine_ready", "1 while the engine runs", "GAUGE", {"version": self._version}, 1
        description = "1 while the API keys file is invalid, and its last valid content applies"
        yield "keys_file_invalid", description, "GAUGE", {}, bool(self._key_store.file_error)
        for task in TASKS:
            labels = {"task": str(task)}
            for name, description in COUNTERS.items():
                total = self._scheduler.stats[name, task]
                yield f"{name}_total", description, "COUNTER", labels, total
            for unit, depth in (
                ("tokens", self._admission.count_queued_tokens(task)),
                ("seconds", self._admission.estimate_queue_seconds(task)),
            ):
                yield f"queued_{unit}", f"Queue depth in {unit}", "GAUGE", labels, depth

    def _read_gpu_samples(self) -> Iterator[MetricUpdate]:
        for device in {engine.device for engine in self._scheduler.engines} - {"cpu"}:
            with suppress(LatechunkError):  # the scheduler detects a failed device
                gpu, labels = cuda_device.get_gpu_info(device), {"device": device}
                used_bytes = gpu.total_bytes - gpu.free_bytes
                yield "gpu_memory_used_bytes", "GPU memory in use", "GAUGE", labels, used_bytes
                yield "gpu_memory_total_bytes", "GPU memory size", "GAUGE", labels, gpu.total_bytes
