"""Publish the engine's metrics on Triton's metrics port. Counters survive an engine restart."""

from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import triton_python_backend_utils as triton

from .channel import MetricUpdate


class MetricPublisher:
    """Each update is a round trip to Triton's process, so a separate thread applies them."""

    def __init__(self) -> None:
        self._families: dict[str, Any] = {}
        self._metrics: dict[str, Any] = {}
        self._gauge_keys: set[str] = set()
        self._executor = ThreadPoolExecutor(1, "latechunk-metrics")

    def publish(self, updates: list[MetricUpdate]) -> Future[None]:
        return self._executor.submit(self._apply_updates, updates)

    def reset_gauges(self) -> None:
        self._executor.submit(lambda: [self._metrics[key].set(0) for key in self._gauge_keys])

    def close(self) -> None:
        self._executor.shutdown()
        self._metrics.clear()  # Triton requires that metrics are deleted before their families
        self._families.clear()

    def _apply_updates(self, updates: list[MetricUpdate]) -> None:
        for name, description, kind, labels, value in updates:
            if name not in self._families:
                triton_kind = getattr(triton.MetricFamily, kind)
                self._families[name] = triton.MetricFamily(name, description, triton_kind)
            if (key := f"{name}{labels}") not in self._metrics:
                self._metrics[key] = self._families[name].Metric(labels=labels)
            if kind == "GAUGE":
                self._gauge_keys.add(key)
                self._metrics[key].set(value)
            else:
                self._metrics[key].increment(value)
