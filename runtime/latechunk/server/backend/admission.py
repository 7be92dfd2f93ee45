"""Admission control. The queue limit is in estimated seconds, so one default suits every device."""

import threading
import time
from collections.abc import Callable

from latechunk import protocol
from latechunk.core.requests import CHARACTERS_PER_TOKEN, TASKS, Task
from latechunk.embedder.embedder import Embedder
from latechunk.errors import Overloaded
from latechunk.server.backend.waitlist import Waitlist

_DEFAULT_QUEUE_SECONDS = 60.0
_QUERY_QUEUE_FRACTION = 1 / 12  # queries are interactive
_REQUEST_OVERHEAD_TOKENS = 8


def estimate_tokens(byte_count: int) -> int:
    """Return the expected token count of a request of `byte_count` bytes, before tokenization."""
    return byte_count // CHARACTERS_PER_TOKEN + _REQUEST_OVERHEAD_TOKENS


class AdmissionController:
    """Bounds each task's queue. Below its limit, a queue admits a request of any size.

    No request is therefore too large to be admitted.

    Args:
        embedder: Provides the scheduler and the cost model.
        queue_seconds: The limit of the document queue, or None for the default.
        clock: Returns the monotonic time in seconds, for the expiry of waitlist entries.
    """

    def __init__(
        self,
        embedder: Embedder,
        queue_seconds: float | None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        queue_seconds = queue_seconds or _DEFAULT_QUEUE_SECONDS
        self._max_queue_seconds: dict[Task, float] = {
            "documents": queue_seconds,
            "queries": queue_seconds * _QUERY_QUEUE_FRACTION,
        }
        self._embedder, self._scheduler = embedder, embedder.scheduler
        self._ops_per_token = embedder.manifest.cost_model.estimate_ops(1)
        self._reserved_tokens = dict.fromkeys(TASKS, 0)  # estimates, for untokenized requests
        self._waitlists = {task: Waitlist(clock) for task in TASKS}
        self._lock = threading.Lock()

    def reserve(self, task: Task, byte_count: int, ticket: int | None = None) -> int:
        """Reserve capacity for a request of `byte_count` bytes, with its `ticket` if it is a retry.

        Returns:
            The estimated token count, to pass to `release` once the request is in the scheduler.

        Raises:
            Overloaded: The queue of `task` is full, or its capacity is reserved for older tickets.
        """
        token_count = estimate_tokens(byte_count)
        waitlist = self._waitlists[task]
        with self._lock:
            queued_seconds = self.estimate_queue_seconds(task)
            free_seconds = self._max_queue_seconds[task] - queued_seconds
            # Only a request with a ticket is compared with the token counts on the waitlist.
            token_seconds = 1 if ticket is None else self._estimate_seconds(task, 1)
            if not waitlist.admit(ticket, token_count, free_seconds / token_seconds):
                advice = "Retry later."
                if ticket is not None:
                    advice = protocol.format_waitlist_position(waitlist.get_position(ticket))
                raise Overloaded(
                    f"{protocol.OVERLOADED_PREFIX} {queued_seconds:.1f} seconds of {task} are "
                    f"queued, and the limit is {self._max_queue_seconds[task]:.3g}. {advice}"
                )
            self._reserved_tokens[task] += token_count
        return token_count

    def release(self, task: Task, token_count: int) -> None:
        """Release `token_count` of the tokens that `reserve` reserved for `task`."""
        with self._lock:
            self._reserved_tokens[task] -= token_count

    def count_queued_tokens(self, task: Task) -> int:
        """Return the queued and reserved tokens of `task`."""
        return self._scheduler.count_queued_tokens(task) + self._reserved_tokens[task]

    def estimate_queue_seconds(self, task: Task) -> float:
        """Return the compute time of the queued and reserved tokens of `task`."""
        return self._scheduler.estimate_queue_seconds(task) + self._estimate_reserved_seconds(task)

    def get_capacity(self) -> protocol.Capacity:
        """Return the throughput and queue estimates from which a client derives its timeouts."""
        window = self._embedder.info.long_window
        window_seconds = self._scheduler.estimate_seconds(
            "documents", self._embedder.manifest.cost_model.estimate_ops(window)
        )
        return protocol.Capacity(
            batch_tokens=self._embedder.batch_tokens,
            token_seconds=window_seconds / window,
            wait_seconds={
                task: limit + window_seconds for task, limit in self._max_queue_seconds.items()
            },
            drain_seconds=self._scheduler.estimate_drain_seconds()
            + sum(map(self._estimate_reserved_seconds, TASKS)),
        )

    def _estimate_reserved_seconds(self, task: Task) -> float:
        return self._estimate_seconds(task, self._reserved_tokens[task])

    def _estimate_seconds(self, task: Task, token_count: int) -> float:
        estimated_ops = token_count * self._ops_per_token
        return self._scheduler.estimate_seconds(task, estimated_ops) / len(self._scheduler.engines)
