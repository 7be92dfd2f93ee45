"""Times a `cuda-w8a8` bundle beside the baselines. Each figure is printed and saved as it comes.

As a program: speed|start BUNDLE DEVICE JSON WORKLOAD...
"""

import json
import logging
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch

from latechunk import Embedder
from latechunk.bundle.manifest import CANARY_FILE
from latechunk.core.batch import PackedBatch, TokenSequence, pack_sequences
from latechunk.core.vectors import compute_cosines
from latechunk.engines.pytorch.engine import TorchEngine
from latechunk.utils.array_types import Array
from latechunk_bench.gpu_suite.baselines import create_baseline
from latechunk_bench.performance.gpu_rates import measure_gpu_rates
from latechunk_bench.performance.profiler import measure_kernel_times
from latechunk_bench.performance.workloads import WorkloadGenerator

_CHUNK_TOKENS = 32
_MIN_REPEATS = 3
_PROFILED_KERNELS = 14
_STREAM_BATCHES = 16


class Measurement:
    def __init__(self, bundle: Path, device: str, output_path: Path) -> None:
        self._embedder = Embedder(bundle, device=device)
        start_seconds = time.time() - psutil.Process().create_time()
        engine = self._embedder.scheduler.engines[0]
        if not isinstance(engine, TorchEngine):
            raise TypeError(f"{bundle} does not have the target cuda-w8a8")
        self._engine, self._bundle, self._output_path = engine, bundle, output_path
        self._on_gpu = device != "cpu"
        self._figures: dict[str, Any] = {}
        gpu = torch.cuda.get_device_name(device) if self._on_gpu else "no GPU"
        self._record("device", f"{gpu}, torch {torch.__version__}")
        self._record("seconds from process start to ready", round(start_seconds, 1))

    def measure_speed(self, workloads: Sequence[str]) -> None:
        with np.load(self._bundle / CANARY_FILE) as archive:
            canary = dict(archive)
        cosine = compute_cosines(self._engine.run(canary).pooled, canary["pooled"]).min()
        self._record("canary", {"cosine": float(cosine), "minimum": float(canary["min_cosine"])})
        batches = {name: self._create_batch(name) for name in workloads}
        seconds = {
            name: self._time_batch(self._engine, "latechunk", name, x)
            for name, x in batches.items()
        }
        for precision in self._list_precisions():
            baseline = create_baseline(self._engine, precision)
            for name, inputs in batches.items():
                self._time_batch(baseline, f"{precision} baseline", name, inputs, seconds[name])
            del baseline
        self._time_streams()
        if self._on_gpu:
            self._record(
                "peak rates, operations or bytes a second", measure_gpu_rates(self._engine.device)
            )
        for name, inputs in batches.items():
            times = measure_kernel_times(self._engine, inputs).most_common(_PROFILED_KERNELS)
            self._record(f"profile {name}, ms", {k[:40]: round(us / 1000, 3) for k, us in times})

    def measure_memory(self, workloads: Sequence[str]) -> None:
        """All that the device holds after `workloads`, with the CUDA context and cached blocks."""
        for name in workloads:
            self._engine.run(self._create_batch(name))
        if self._on_gpu:
            free_bytes, total_bytes = torch.cuda.mem_get_info(self._engine.device)
            self._record("device memory, GB", round((total_bytes - free_bytes) / 1e9, 2))

    def _list_precisions(self) -> list[str]:
        has_fp8 = not self._on_gpu or torch.cuda.get_device_capability(self._engine.device) >= (
            8,
            9,
        )
        return ["bf16", "fp8"] if has_fp8 else ["bf16"]

    def _create_batch(self, workload: str) -> PackedBatch:
        count, length = map(int, workload.split("x"))
        starts = np.arange(0, length, _CHUNK_TOKENS)
        spans = np.stack([starts, np.minimum(starts + _CHUNK_TOKENS, length)], 1)
        ids = np.random.default_rng(0).integers(
            0, self._engine.executor.vocab_size, (count, length)
        )
        return pack_sequences([TokenSequence(row, spans) for row in ids])

    def _time_batch(
        self,
        engine: TorchEngine,
        label: str,
        workload: str,
        inputs: PackedBatch,
        latechunk_seconds: float | None = None,
    ) -> float:
        """From token ids on the host to vectors on the host."""
        token_count, run = len(inputs["input_ids"]), partial(engine.run, inputs)
        # A GPU reaches its power limit only under sustained load.
        seconds = _measure_median(run, (2 if token_count > 4096 else 0.3) * self._on_gpu)
        figures = {"ms": round(1000 * seconds, 3), "tokens a second": round(token_count / seconds)}
        if latechunk_seconds:
            figures["latechunk's speedup"] = round(seconds / latechunk_seconds, 3)
            similarity = compute_cosines(run().pooled, self._engine.run(inputs).pooled).mean()
            figures["mean cosine to latechunk"] = round(float(similarity), 5)
        self._record(f"{label} {workload}", figures)
        return seconds

    def _time_streams(self) -> None:
        """From text, by one caller of `Embedder`: whether the host keeps the device busy."""
        embedder, random = self._embedder, np.random.default_rng(0)
        generator = WorkloadGenerator(lambda _, text: len(text), embedder.info.long_window)
        size = (_STREAM_BATCHES if self._on_gpu else 1) * embedder.batch_tokens * 3  # characters
        long_texts = [generator.generate_prose(size // 4, random) for _ in range(4)]
        streams: dict[str, tuple[list[Any], int | None]] = {
            "short documents": (
                [generator.generate_prose(200, random) for _ in range(size // 280)],
                None,
            ),
            "documents of 2,000 characters": (
                [generator.generate_prose(2000, random) for _ in range(size // 2000)],
                512,
            ),
            "given chunks at a window of 128": ([text.split(". ") for text in long_texts], 128),
        }

        def read_counters() -> Array:
            names = "tokens", "batches", "compute_seconds"
            return np.array([embedder.scheduler.stats[name, "documents"] for name in names])

        for name, (documents, window) in streams.items():
            before, started = read_counters(), time.perf_counter()
            embedder.embed_documents(documents, window=window)
            seconds = time.perf_counter() - started
            tokens, batches, compute_seconds = read_counters() - before
            figures = {
                "computed tokens a second": round(tokens / seconds),
                "tokens a batch": round(tokens / batches),
                "engine busy": round(compute_seconds / seconds, 3),
            }
            self._record(f"Embedder, {name}", figures)

    def _record(self, name: str, value: Any) -> None:
        self._figures[name] = value
        self._output_path.write_text(json.dumps(self._figures, indent=1) + "\n")
        print(f"{name}: {json.dumps(value)}", flush=True)


def _measure_median(run: Callable[[], object], min_seconds: float) -> float:
    run()
    times: list[float] = []
    while len(times) < _MIN_REPEATS or sum(times) < min_seconds:
        started = time.perf_counter()
        run()
        times.append(time.perf_counter() - started)
    return statistics.median(times)


if __name__ == "__main__":
    mode, bundle_name, device_name, output_name, *workload_names = sys.argv[1:]
    logging.basicConfig()
    logging.getLogger("latechunk").setLevel(logging.DEBUG)
    measurement = Measurement(Path(bundle_name), device_name, Path(output_name))
    if mode == "speed":
        measurement.measure_speed(workload_names)
    else:
        measurement.measure_memory(workload_names)
