"""The canary: a small batch with known vectors, which an engine must reproduce at startup."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from latechunk.core.batch import ModelOutput, PackedBatch
from latechunk.core.vectors import compute_cosines
from latechunk.errors import LatechunkError
from latechunk.utils.array_types import FloatArray


def write_canary(path: Path, inputs: PackedBatch, pooled: FloatArray, min_cosine: float) -> None:
    """Write `inputs`, their expected `pooled` output and the threshold `min_cosine` to `path`."""
    arrays = inputs | {"pooled": pooled, "min_cosine": np.asarray(min_cosine)}
    np.savez(path, allow_pickle=False, **arrays)


def check_canary(path: Path, run_batch: Callable[[PackedBatch], ModelOutput]) -> None:
    """Raise `LatechunkError` unless `run_batch` reproduces the vectors stored at `path`."""
    with np.load(path) as archive:
        inputs = dict(archive)
    expected, min_cosine = inputs.pop("pooled"), float(inputs.pop("min_cosine"))
    actual_cosine = compute_cosines(run_batch(inputs).pooled, expected).min()
    if not actual_cosine >= min_cosine:  # also true for NaN
        raise LatechunkError(
            f"canary check failed for {path.parent}: cosine={actual_cosine:.6f} is below "
            f"min_cosine={min_cosine:.6f}. This machine does not reproduce the exported vectors."
        )
