import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from latechunk.core.batch import TokenSequence
from latechunk.scheduler.queue import QUERY_SHARE, QueueEntry, RequestQueue, get_batch_size


def create_entry(length, task="documents"):
    return QueueEntry(
        TokenSequence(np.zeros(length), np.array([[0, length]])), task, length, print, bool
    )


def create_queue(entries, token_budget):
    queue = RequestQueue(token_budget)
    for entry in entries:
        queue.add_entry(entry)
    return queue


def get_lengths(batch):
    return [len(entry.sequence.ids) for entry in batch]


def test_pop_batch_fills_budget_in_order_and_isolates_oversized_entry():
    queue = create_queue(map(create_entry, [4, 6, 9, 10, 11, 1, 30, 2]), 10)
    assert [*map(get_lengths, iter(queue.pop_batch, []))] == [
        [4, 6],
        [9],
        [10],
        [11],
        [1],
        [30],
        [2],
    ]
    assert queue.token_counts == queue.estimated_ops == {"documents": 0, "queries": 0}


def test_batch_size_is_bounded_by_sequence_count_and_padding():
    assert get_batch_size([1] * 2000, 16_384) == 512
    assert get_batch_size([8192, *[1] * 2000], 16_384) == 32


@given(st.lists(st.tuples(st.integers(1, 30), st.sampled_from(["documents", "queries"]))))
def test_queue_pops_each_entry_once_in_fifo_order(specs):
    entries = [create_entry(*spec) for spec in specs]
    batches = list(iter(create_queue(entries, 20).pop_batch, []))
    assert all(len(batch) == 1 or sum(get_lengths(batch)) <= 20 for batch in batches)
    for task in ("documents", "queries"):
        popped = [entry for batch in batches for entry in batch if entry.task == task]
        assert popped == [entry for entry in entries if entry.task == task]


def test_query_has_priority_over_queued_documents():
    queue = create_queue([create_entry(100) for _ in range(50)], 100)
    for _ in range(50):
        queue.add_entry(create_entry(16, "queries"))
        assert [get_lengths(queue.pop_batch()), get_lengths(queue.pop_batch())] == [[16], [100]]


def test_queries_do_not_starve_documents():
    queue = create_queue([create_entry(100), create_entry(10, "queries")] * 100, 100)
    order = [queue.pop_batch()[0].task for _ in range(2 * QUERY_SHARE + 2)]
    assert order == (["queries"] * QUERY_SHARE + ["documents"]) * 2
