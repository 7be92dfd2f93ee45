"""Measure elapsed time.

Baseline workers import this module in other environments, so it uses only the standard library.
"""

import time
from collections.abc import Callable


class Timer:
    """A context manager that stores the duration of its block in `seconds`, read from `clock`."""

    seconds: float

    def __init__(self, clock: Callable[[], float] = time.perf_counter) -> None:
        self._clock = clock
        self._start_time = clock()

    @property
    def elapsed_seconds(self) -> float:
        """The time since the block was entered, or else since construction."""
        return self._clock() - self._start_time

    def __enter__(self) -> "Timer":
        self._start_time = self._clock()
        return self

    def __exit__(self, *_: object) -> None:
        self.seconds = self.elapsed_seconds


def measure_seconds(
    function: Callable[[], object], clock: Callable[[], float] = time.perf_counter
) -> float:
    """Return the duration of one call to `function`, read from `clock`."""
    with Timer(clock) as timer:
        function()
    return timer.seconds


def measure_min_seconds(
    function: Callable[[], object], min_repeats: int, min_total_seconds: float = 0
) -> float:
    """Return the shortest wall time of `function`.

    It is called at least `min_repeats` times, and until the calls total `min_total_seconds`.
    """
    durations: list[float] = []
    while len(durations) < min_repeats or sum(durations) < min_total_seconds:
        durations.append(measure_seconds(function))
    return min(durations)
