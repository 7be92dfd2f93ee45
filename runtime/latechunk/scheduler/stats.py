"""Thread-safe counters by name and task, which the server exports as metrics."""

import threading
from collections import defaultdict

from latechunk.core.requests import Task


class SchedulerStats:
    def __init__(self) -> None:
        self._totals: defaultdict[tuple[str, Task], float] = defaultdict(float)
        self._lock = threading.Lock()

    def add(self, task: Task, **amounts: float) -> None:
        """Increment the counters of `task` that `amounts` names."""
        with self._lock:
            for name, amount in amounts.items():
                self._totals[name, task] += amount

    def __getitem__(self, key: tuple[str, Task]) -> float:
        return self._totals.get(key, 0)
