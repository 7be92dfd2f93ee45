"""The request queue, and the policy that selects the next batch."""

import time
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import islice

from latechunk.core.batch import ModelOutput, TokenSequence
from latechunk.core.context import RequestContext
from latechunk.core.requests import TASKS, Task

QUERY_SHARE = 3
"""The ratio of query operations to document operations while both queues are non-empty."""

# Some kernels keep a state for each sequence, or a row padded to the longest sequence.
_MAX_BATCH_SEQUENCES = 512
_MAX_PADDING_FACTOR = 16


@dataclass(frozen=True, eq=False)
class QueueEntry:
    sequence: TokenSequence
    task: Task
    estimated_ops: int
    """From `CostModel.estimate_ops`."""
    on_result: Callable[[ModelOutput | Exception], None]
    """Called once, unless the entry is cancelled."""
    is_cancelled: Callable[[], bool]
    """Polled immediately before the entry runs."""
    context: RequestContext | None = None
    """Receives the entry's token count and timing."""
    queued_at: float = field(default_factory=time.monotonic)


def get_batch_size(lengths: Iterable[int], token_budget: int) -> int:
    """Return how many leading sequences of `lengths` fit one batch of `token_budget` tokens.

    A sequence that exceeds `token_budget` forms a batch of its own.
    """
    batch_size = token_count = max_seqlen = 0
    for length in lengths:
        token_count, max_seqlen = token_count + length, max(max_seqlen, length)
        exceeds_padding = (batch_size + 1) * max_seqlen > _MAX_PADDING_FACTOR * token_budget
        if batch_size and (
            token_count > token_budget or exceeds_padding or batch_size == _MAX_BATCH_SEQUENCES
        ):
            break
        batch_size += 1
    return batch_size


class RequestQueue:
    """One FIFO queue per task. Queries have priority, up to `QUERY_SHARE`. Not thread-safe."""

    def __init__(self, token_budget: int) -> None:
        self.token_counts = dict.fromkeys(TASKS, 0)
        self.estimated_ops = dict.fromkeys(TASKS, 0)
        self._token_budget = token_budget
        self._entries: dict[Task, deque[QueueEntry]] = {task: deque() for task in TASKS}
        self._priority_ops = 0  # operations of the queries that ran while documents waited

    def add_entry(self, entry: QueueEntry) -> None:
        self._entries[entry.task].append(entry)
        self._update_totals(entry, 1)

    def peek_batch(self) -> list[QueueEntry]:
        """Return the next batch without removing it."""
        queries, documents = self._peek_task_batch("queries"), self._peek_task_batch("documents")
        is_starved = documents and self._priority_ops >= QUERY_SHARE * sum(
            entry.estimated_ops for entry in documents
        )
        return documents if is_starved or not queries else queries

    def pop_batch(self) -> list[QueueEntry]:
        """Remove and return the next batch, which is empty if the queue is."""
        batch = self.peek_batch()
        for entry in batch:
            self._entries[entry.task].popleft()
            self._update_totals(entry, -1)
            has_priority = entry.task == "queries" and self._entries["documents"]
            self._priority_ops = self._priority_ops + entry.estimated_ops if has_priority else 0
        return batch

    def _peek_task_batch(self, task: Task) -> list[QueueEntry]:
        entries = self._entries[task]
        lengths = (len(entry.sequence.ids) for entry in entries)
        return list(islice(entries, get_batch_size(lengths, self._token_budget)))

    def _update_totals(self, entry: QueueEntry, sign: int) -> None:
        self.token_counts[entry.task] += sign * len(entry.sequence.ids)
        self.estimated_ops[entry.task] += sign * entry.estimated_ops
