"""Dispatch batches from one queue to the engines, each of which has its own thread."""

import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from latechunk.core.batch import ModelOutput, pack_sequences
from latechunk.core.requests import TASKS, Task
from latechunk.engines.base import Engine
from latechunk.errors import LatechunkError, Unavailable
from latechunk.scheduler.batch_runner import run_batch
from latechunk.scheduler.queue import QueueEntry, RequestQueue
from latechunk.scheduler.stats import SchedulerStats

_THROUGHPUT_DECAY = 0.9  # per batch, in the exponential moving average of throughput
_STALL_TIMEOUT_SECONDS = 120
_STALL_TIMEOUT_FACTOR = 30


class Scheduler:
    """Batches queued sequences up to `token_budget` tokens, and runs them on `engines`.

    An engine dequeues a batch only when it is idle, which balances unequal sequence lengths.
    Meanwhile a host thread delivers results and prefetches the next batch. That batch stays in the
    queue, so a later query still has priority over it.
    """

    def __init__(self, engines: Sequence[Engine], token_budget: int) -> None:
        self.engines = engines
        self.token_budget = token_budget
        self.stats = SchedulerStats()
        self._queue = RequestQueue(token_budget)
        self._lock = threading.Lock()
        self._delivery_lock = threading.Lock()
        self._pending_deliveries = 0
        self._idle_engines = list(reversed(engines))
        self._engine_executors = {
            engine: ThreadPoolExecutor(1, "latechunk-engine") for engine in engines
        }
        self._host_executor = ThreadPoolExecutor(1, "latechunk-host")
        self._prefetched: tuple[list[QueueEntry], Any] = [], None
        self._running_batches: dict[
            Engine, tuple[float, float]
        ] = {}  # start time, expected seconds
        self._recent_timings = dict.fromkeys(TASKS, engines[0].canary_timing)
        self._failure: Unavailable | None = None
        self._is_closed = False

    def submit(self, entries: Sequence[QueueEntry]) -> None:
        """Enqueue `entries`, and wake the idle engines."""
        with self._lock:
            if self._is_closed:
                raise LatechunkError("this Embedder is closed")
            for entry in entries:
                self._queue.add_entry(entry)
            for _ in range(min(len(self._idle_engines), len(entries))):
                engine = self._idle_engines.pop()
                self._engine_executors[engine].submit(self._drain_queue, engine)

    def estimate_seconds(self, task: Task, estimated_ops: float) -> float:
        """Return one engine's time for `estimated_ops`, at the recent throughput of `task`."""
        recent_seconds, recent_ops = self._recent_timings[task]
        return estimated_ops * recent_seconds / recent_ops

    def count_queued_tokens(self, task: Task) -> int:
        return self._queue.token_counts[task]

    def estimate_queue_seconds(self, task: Task) -> float:
        """Return the time that all engines together need for the queued entries of `task`."""
        return self.estimate_seconds(task, self._queue.estimated_ops[task]) / len(self.engines)

    def estimate_drain_seconds(self) -> float:
        """Return the time until all running and queued entries are complete."""
        running_seconds = max(
            (expected_seconds for _, expected_seconds in list(self._running_batches.values())),
            default=0,
        )
        return running_seconds + sum(map(self.estimate_queue_seconds, TASKS))

    def check_health(self) -> None:
        """Raise `Unavailable` if an engine has failed, or has exceeded its stall timeout."""
        if self._failure:
            raise Unavailable(str(self._failure))
        for engine, (start_time, expected_seconds) in list(self._running_batches.items()):
            elapsed = time.monotonic() - start_time
            timeout = _STALL_TIMEOUT_SECONDS + _STALL_TIMEOUT_FACTOR * expected_seconds
            if elapsed > timeout:
                raise Unavailable(
                    f"the engine on {engine.device} is stalled: its batch has run for "
                    f"{elapsed:.0f} s, and the timeout is {timeout:.0f} s"
                )

    def close(self) -> None:
        """Finish the accepted entries, and release the engines."""
        with self._lock:
            self._is_closed = True
        for executor in (*self._engine_executors.values(), self._host_executor):
            executor.shutdown()
        self.engines, self._idle_engines, self._engine_executors = [], [], {}

    def _drain_queue(self, engine: Engine) -> None:
        while True:
            with self._lock:
                if not (entries := self._queue.pop_batch()):
                    self._idle_engines.append(engine)
                    self._prefetched = [], None  # its entries would keep their requests alive
                    return
            try:
                batch = [entry for entry in entries if not entry.is_cancelled()]
                if len(batch) < len(entries):
                    self.stats.add(entries[0].task, dropped=len(entries) - len(batch))
                results = self._execute_batch(engine, batch) if batch else []
            except BaseException as error:  # a Rust panic is not an Exception
                self._failure = Unavailable(f"the scheduler failed: {error!r}")
                batch, results = entries, [self._failure] * len(entries)
            self._dispatch_results(batch, results)

    def _dispatch_results(
        self, batch: list[QueueEntry], results: Sequence[ModelOutput | Exception]
    ) -> None:
        """Deliver in order. With nothing queued, a switch to the host thread only adds latency."""
        with self._lock:
            is_idle = not self._pending_deliveries and not any(self._queue.token_counts.values())
            self._pending_deliveries += 1
        if is_idle and len(batch) == 1:
            self._deliver_results(batch, results)
        else:
            self._host_executor.submit(self._deliver_results, batch, results)

    def _deliver_results(
        self, batch: list[QueueEntry], results: Sequence[ModelOutput | Exception]
    ) -> None:
        with self._delivery_lock:
            for entry, result in zip(batch, results, strict=True):
                try:
                    entry.on_result(result)
                except BaseException as error:  # the batch's other callers must not hang
                    self._failure = Unavailable(f"the scheduler failed: {error!r}")
        with self._lock:
            self._pending_deliveries -= 1

    def _execute_batch(
        self, engine: Engine, batch: list[QueueEntry]
    ) -> Sequence[ModelOutput | Exception]:
        if self._failure:
            return [self._failure] * len(batch)
        prefetched_batch, prepared = self._prefetched
        if any(self._queue.token_counts.values()):
            self._host_executor.submit(self._prefetch_batch, engine)
        task, estimated_ops = batch[0].task, sum(entry.estimated_ops for entry in batch)
        start_time = time.monotonic()
        sequences = [entry.sequence for entry in batch]
        self._running_batches[engine] = start_time, self.estimate_seconds(task, estimated_ops)
        try:
            results = run_batch(engine, sequences, prepared if prefetched_batch == batch else None)
        except Unavailable as failure:
            self._failure = failure
            return [failure] * len(batch)
        finally:
            del self._running_batches[engine]
        elapsed = time.monotonic() - start_time
        with self._lock:  # several engines can run windows of one request
            for entry in batch:
                if entry.context:
                    entry.context.record_window(
                        len(entry.sequence.ids), entry.queued_at, start_time, start_time + elapsed
                    )
        recent_seconds, recent_ops = self._recent_timings[task]
        self._recent_timings[task] = (
            _THROUGHPUT_DECAY * recent_seconds + elapsed,
            _THROUGHPUT_DECAY * recent_ops + estimated_ops,
        )
        token_count = sum(len(sequence.ids) for sequence in sequences)
        self.stats.add(
            task,
            batches=1,
            batch_fill=min(token_count / self.token_budget, 1),
            sequences=len(batch),
            tokens=token_count,
            queue_seconds=sum(start_time - entry.queued_at for entry in batch),
            compute_seconds=elapsed,
        )
        return results

    def _prefetch_batch(self, engine: Engine) -> None:
        with self._lock:
            batch = self._queue.peek_batch()
        if batch and batch != self._prefetched[0]:
            prepared = engine.prepare(pack_sequences([entry.sequence for entry in batch]))
            with self._lock:
                if len(self._idle_engines) < len(self.engines):
                    self._prefetched = batch, prepared
