"""Fast int8 quantization of a timing bundle (`layer_repeats > 1`).

The graph is that of a normal export. The weights are rounded to nearest, and all distinct stages
are in memory at once, so each is loaded once per precision and they are processed in parallel.
"""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike

from latechunk.core.batch import TokenSequence
from latechunk.core.vectors import compute_cosines
from latechunk.utils.array_types import FloatArray
from latechunk.utils.system import count_usable_cores
from latechunk_export.calibration.calibrator import InputStatistics
from latechunk_export.calibration.layerwise_runner import LayerwiseRunner, StageFunction

_CALIBRATION_TOKENS = 256
_MAX_WORKERS = 8  # each holds a layer's largest matrices in fp32


def quantize_for_timing(
    runner: LayerwiseRunner,
    samples: Sequence[TokenSequence],
    canary: Sequence[TokenSequence],
    layer_repeats: int,
) -> tuple[FloatArray, float]:
    """Quantize `runner`, with smoothing factors from the first tokens of `samples`.

    Returns the pooled values of `canary` at full depth, and their sensitivity to another device's
    rounding: the largest cosine distance to a pass whose hidden states are rounded to bfloat16.
    The distance to float would include the weights' rounding error, which is the same everywhere.
    """

    def run_canary(stage_functions: Sequence[StageFunction], dtype: DTypeLike) -> FloatArray:
        embedding, *layers, pooling = stage_functions
        hidden_states = runner.create_initial_states(canary)
        for run_stage in (embedding, *layers * layer_repeats, pooling):
            hidden_states = run_stage(
                canary, [x.astype(dtype).astype(np.float32) for x in hidden_states], None
            )
        return np.concatenate(hidden_states)

    token_ids = max((sample.ids for sample in samples), key=len)[:_CALIBRATION_TOKENS]
    calibration = [TokenSequence(token_ids, np.array([[0, len(token_ids)]]))]
    statistics = {stage.name: InputStatistics(use_gptq=False) for stage in runner.stages[:-1]}

    def quantize_stage(name: str) -> None:
        statistics[name].quantize_into(runner.set_precision(name, int8=True))

    with ThreadPoolExecutor(min(count_usable_cores(), _MAX_WORKERS)) as executor:
        stage_functions = list(executor.map(runner.load_stage, runner.stages))
        hidden_states = runner.create_initial_states(calibration)
        for index, stage_statistics in enumerate(statistics.values()):
            hidden_states = stage_functions[index](
                calibration, hidden_states, stage_statistics.observe
            )
        del stage_functions
        list(executor.map(quantize_stage, statistics))
        stage_functions = list(executor.map(runner.load_stage, runner.stages))
    pooled = run_canary(stage_functions, np.float32)
    perturbed = run_canary(stage_functions, ml_dtypes.bfloat16)
    return pooled, float(1 - compute_cosines(pooled, perturbed).min())
