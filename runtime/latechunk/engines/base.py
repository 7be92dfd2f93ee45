"""The interface between the scheduler and an engine."""

import re
import time
from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from latechunk.bundle.canary import check_canary
from latechunk.bundle.loader import Bundle
from latechunk.bundle.manifest import CANARY_FILE
from latechunk.core.batch import SEQUENCE_OFFSETS, ModelOutput, PackedBatch

_OUT_OF_MEMORY_MESSAGE = re.compile(
    r"out of memory|failed to allocate memory|can't allocate memory|ALLOC_FAILED|bad_alloc"
    r"|available memory of \d+ is smaller",
    re.IGNORECASE,
)


class Engine(ABC):
    """One copy of a model on one device. It is used by one thread at a time."""

    def __init__(self, bundle: Bundle, device: str, threads: int) -> None:
        self.device = device
        self.canary_timing = 1.0, 1.0
        """The duration of the canary in seconds, and its estimated operations."""
        self._canary_path, self._cost_model = (
            bundle.directory / CANARY_FILE,
            bundle.manifest.cost_model,
        )

    @abstractmethod
    def prepare(self, inputs: PackedBatch) -> Any:
        """Do the host-side work for `inputs`. Any thread or engine of this bundle may do it."""

    @abstractmethod
    def compute(self, prepared: Any) -> ModelOutput:
        """Run the forward pass on `prepared`, which `prepare` returned."""

    @abstractmethod
    def abort(self) -> None:
        """Fail the running batch and all later ones. A full window can take many minutes."""

    def run(self, inputs: PackedBatch) -> ModelOutput:
        """Prepare and compute the batch `inputs`."""
        return self.compute(self.prepare(inputs))

    def check_canary(self) -> None:
        """Raise `LatechunkError` unless this engine reproduces the canary's vectors."""
        check_canary(self._canary_path, self._run_timed)

    def _run_timed(self, inputs: PackedBatch) -> ModelOutput:
        start_time, output = time.monotonic(), self.run(inputs)
        lengths = np.diff(inputs[SEQUENCE_OFFSETS]).tolist()
        self.canary_timing = (
            time.monotonic() - start_time,
            sum(map(self._cost_model.estimate_ops, lengths)),
        )
        return output


def get_default_token_budget(device: str) -> int:
    """Return the tokens per batch for `device`. On a CPU, larger batches only spill the cache."""
    return 1024 if device == "cpu" else 16_384


def is_out_of_memory(error: Exception) -> bool:
    """Return whether `error` is a failed allocation. ONNX Runtime and cuBLAS have no such type."""
    return isinstance(error, MemoryError) or bool(_OUT_OF_MEMORY_MESSAGE.search(str(error)))
