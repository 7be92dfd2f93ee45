"""The scheduler with engines that block or fail. A sequence's output is its length."""

import queue
import threading
from dataclasses import replace

import numpy as np
import pytest

from latechunk import Embedder, LatechunkError, Unavailable
from latechunk.core.batch import ModelOutput, TokenSequence
from latechunk.engines import Engine
from latechunk.scheduler import scheduler as scheduler_module
from latechunk.scheduler.queue import QueueEntry
from latechunk.scheduler.scheduler import Scheduler
from support import TEXTS, assert_embeddings_equal, wait_until


class BlockingFakeEngine(Engine):
    """Runs one batch per permit of `semaphore`."""

    def __init__(self, inject_fault=lambda lengths: None, permits=1000):
        self.device, self.canary_timing, self.is_healthy = "fake", (1e-6, 1), True
        self.prepared, self.started = [], queue.Queue()
        self.semaphore, self._inject_fault = threading.Semaphore(permits), inject_fault

    def prepare(self, inputs):
        self.prepared.append(np.diff(inputs["sequence_offsets"]).tolist())
        return self.prepared[-1]

    def compute(self, lengths):
        self.started.put(lengths)
        assert self.semaphore.acquire(timeout=60)
        return ModelOutput(
            *[np.array(lengths, float)[:, None] * (self._inject_fault(lengths) or 1)] * 2
        )

    def check_canary(self):
        assert self.is_healthy

    def abort(self):
        pass


def create_entries(lengths, results, task="documents", is_cancelled=bool):
    sequences = (TokenSequence(np.full(n, n), np.array([[0, n]])) for n in lengths)
    return [QueueEntry(s, task, len(s.ids), results.append, is_cancelled) for s in sequences]


def run_sequences(engine, lengths):
    results, scheduler = [], Scheduler([engine], token_budget=100)
    scheduler.submit(create_entries(lengths, results))
    scheduler.close()
    return [r if isinstance(r, Exception) else r.pooled.item() for r in results], scheduler


def test_query_has_priority_over_prefetched_batch():
    engine, results = BlockingFakeEngine(permits=0), []
    scheduler = Scheduler([engine], token_budget=100)
    scheduler.submit(create_entries([90, 91, 92], results))
    wait_until(lambda: scheduler._prefetched[1] == [91])
    assert engine.started.get() == [90]
    scheduler.submit(create_entries([5], results, "queries"))
    engine.semaphore.release(4)
    scheduler.close()
    assert [result.pooled.item() for result in results] == [90, 5, 91, 92]
    assert engine.prepared.count([91]) == 1


def test_scheduler_drops_entry_cancelled_after_prefetch():
    engine, results, cancelled = BlockingFakeEngine(permits=0), [], threading.Event()
    scheduler = Scheduler([engine], token_budget=100)
    scheduler.submit(
        [
            *create_entries([90], results),
            *create_entries([40], results, is_cancelled=cancelled.is_set),
            *create_entries([41], results),
        ]
    )
    wait_until(lambda: [40, 41] in engine.prepared)
    cancelled.set()
    engine.semaphore.release(2)
    scheduler.close()
    assert list(engine.started.queue) == [[90], [41]]
    assert [result.pooled.item() for result in results] == [90, 41]


def test_idle_engine_drains_queue_while_other_engine_is_busy():
    busy_engine, idle_engine, results = BlockingFakeEngine(permits=0), BlockingFakeEngine(), []
    scheduler = Scheduler([busy_engine, idle_engine], token_budget=100)
    scheduler.submit(create_entries([5000], results))
    assert busy_engine.started.get() == [5000]
    scheduler.submit(create_entries([50] * 20, results))
    wait_until(lambda: len(results) == 20)
    busy_engine.semaphore.release()
    scheduler.close()
    assert list(idle_engine.started.queue) == [[50, 50]] * 10


def test_two_engines_match_one_engine_on_skewed_lengths(models, monkeypatch):
    documents = [
        TEXTS["english"],
        *(TEXTS["german"][:n] for n in range(10, 900, 20)),
        TEXTS["hindi"],
    ]
    with Embedder(models.get_bundle("tiny", "int8"), device=["cpu", "cpu"]) as model:
        used_engines = set()
        for engine in model.scheduler.engines:
            compute = engine.compute
            monkeypatch.setattr(
                engine, "compute", lambda x, run=compute: used_engines.add(run) or run(x)
            )
        results = model.embed_documents(documents)
    assert (len(used_engines), model.info.device) == (2, "cpu, cpu")
    assert_embeddings_equal(results, models.get_embedder("tiny", "int8").embed_documents(documents))


@pytest.mark.parametrize(
    "message",
    [
        "CUDA out of memory. Tried to allocate 3.00 GiB",
        "BFCArena::AllocateRawInternal Failed to allocate memory for requested buffer of size 9",
        "CUBLAS failure 3: CUBLAS_STATUS_ALLOC_FAILED",
    ],
)
def test_out_of_memory_batch_is_bisected(message, log_events):
    def inject_fault(lengths):
        if sum(lengths) > 25:
            raise RuntimeError(message)

    *short_results, too_long, last = run_sequences(
        BlockingFakeEngine(inject_fault), [10, 11, 12, 13, 14, 30, 9]
    )[0]
    assert [*short_results, last] == [10, 11, 12, 13, 14, 9]
    assert "out of memory for 30 tokens. Lower the window" in str(too_long)
    assert {(name, fields["cause"]) for name, fields in log_events} == {
        ("batch_bisected", "out_of_memory"),
        ("sequence_failed", "out_of_memory"),
    }


def test_failing_sequence_is_isolated():
    def inject_fault(lengths):
        if 7 in lengths:
            raise ValueError("a bad id")

    (first, error, last), scheduler = run_sequences(BlockingFakeEngine(inject_fault), [2, 7, 3])
    assert (first, type(error), last) == (2, LatechunkError, 3)
    scheduler.check_health()


def test_nan_is_isolated_to_its_sequence():
    results, _ = run_sequences(
        BlockingFakeEngine(lambda lengths: np.nan if 7 in lengths else 1), [2, 7, 3]
    )
    np.testing.assert_array_equal(results, [2, np.nan, 3])


def test_failed_engine_fails_queued_entries_and_health_check():
    def inject_fault(_):
        engine.is_healthy = False
        raise RuntimeError("an illegal memory access")

    engine = BlockingFakeEngine(inject_fault)
    results, scheduler = run_sequences(engine, [90, 91, 92])
    assert [type(result) for result in results] == [Unavailable] * 3
    assert list(engine.started.queue) == [[90]]
    with pytest.raises(Unavailable, match="an illegal memory access"):
        scheduler.check_health()


def test_engine_thread_crash_fails_running_queued_and_later_entries():
    scheduler, results = Scheduler([BlockingFakeEngine()], token_budget=100), []
    scheduler.submit(
        [
            *create_entries([90], results, is_cancelled=lambda: 1 / 0),
            *create_entries([91, 92], results),
        ]
    )
    wait_until(lambda: len(results) == 3)
    scheduler.submit(create_entries([5], results, "queries"))
    scheduler.close()
    assert [type(result) for result in results] == [Unavailable] * 4
    with pytest.raises(Unavailable, match="ZeroDivisionError"):
        scheduler.check_health()


def test_embedder_raises_when_its_engine_raises_a_base_exception(models, monkeypatch):
    def raise_panic(_):
        raise BaseException("panicked")

    with Embedder(models.get_bundle("tiny", "float")) as model:
        monkeypatch.setattr(model.scheduler.engines[0], "compute", raise_panic)
        for _ in range(2):
            with pytest.raises(Unavailable, match="panicked"):
                model.embed_queries(["a question"])


def test_failing_delivery_does_not_block_the_rest_of_its_batch():
    scheduler, results = Scheduler([BlockingFakeEngine()], token_budget=100), []
    [first, second] = create_entries([2, 3], results)
    scheduler.submit([replace(first, on_result=lambda _: 1 / 0), second])
    scheduler.close()
    assert [result.pooled.item() for result in results] == [3]


def test_stalled_engine_fails_health_check(monkeypatch):
    engine = BlockingFakeEngine(permits=0)
    scheduler = Scheduler([engine], token_budget=100)
    scheduler.submit(create_entries([90], []))
    engine.started.get()
    scheduler.check_health()
    monkeypatch.setattr(scheduler_module, "_STALL_TIMEOUT_SECONDS", -1)
    with pytest.raises(Unavailable, match="is stalled"):
        scheduler.check_health()
    engine.semaphore.release()
    scheduler.close()


def test_time_estimates_follow_queued_ops_and_throughput():
    engine = BlockingFakeEngine(permits=0)
    engine.canary_timing = 2.0, 100
    scheduler = Scheduler([engine], token_budget=100)
    scheduler.submit(create_entries([100, 100, 50], []))
    engine.started.get()
    assert (
        scheduler.count_queued_tokens("documents"),
        scheduler.estimate_queue_seconds("documents"),
    ) == (150, 3)
    assert scheduler.estimate_drain_seconds() == 5
    engine.semaphore.release(3)
    scheduler.close()
