"""Quantize a model one stage at a time, and measure its accuracy on held-out text."""

from collections.abc import Sequence
from functools import partial
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from latechunk.bundle.manifest import QuantizationAccuracy
from latechunk.core.batch import TokenSequence
from latechunk.core.vectors import compute_cosines, normalize_vectors
from latechunk.utils.array_types import Array, FloatArray
from latechunk_export.calibration.attention_sinks import SinkDetector
from latechunk_export.calibration.layerwise_runner import HiddenStates, LayerwiseRunner
from latechunk_export.calibration.mixed_precision import FloatSelector, Projection
from latechunk_export.models.base import Stage
from latechunk_export.quantization.external_data import WeightFile
from latechunk_export.quantization.gptq import HessianAccumulator
from latechunk_export.targets.cpu.routing import FloatRouting

_ERROR_MARGIN = 0.9  # fraction of the allowed error: a narrow miss costs another pass
_TAIL_ERROR_RATIO = 20  # maximum chunk error / mean error: cosine 0.98 for a mean of 0.999
# One chunk's error is not proportional to the total: a slight change can move a token back across
# an attention-sink threshold. So rounds for the tail start with this fraction, and double it.
_FIRST_TAIL_FRACTION = 0.05


class InputStatistics:
    """The input Hessian of each projection in one stage."""

    def __init__(self, *, use_gptq: bool = True) -> None:
        self._use_gptq = use_gptq
        self._hessians: dict[str, tuple[Projection, HessianAccumulator]] = {}

    def observe(self, weights: Projection, x: FloatArray) -> None:
        """Accumulate the input activations `x` of the projection `weights`."""
        if weights[0].name not in self._hessians:
            self._hessians[weights[0].name] = (
                weights,
                HessianAccumulator(x.shape[1], use_gptq=self._use_gptq),
            )
        self._hessians[weights[0].name][1].add_batch(x)

    def list_projections(self) -> list[Projection]:
        return [weights for weights, _ in self._hessians.values()]

    def quantize_into(self, file: WeightFile) -> None:
        """Quantize every observed projection, and write it to `file`."""
        for weights, hessian in self._hessians.values():
            file.quantize(weights, hessian)


class Calibrator:
    """Quantizes the stages of `runner`, and validates them on the held-out `check_samples`."""

    def __init__(self, runner: LayerwiseRunner, check_samples: Sequence[TokenSequence]) -> None:
        self._runner = runner
        self._check_samples = check_samples
        self._projections: dict[str, list[Projection]] = {}
        self._sink_detector = SinkDetector(check_samples)

    def quantize(self, samples: Sequence[TokenSequence], min_cosine: float) -> QuantizationAccuracy:
        """Quantize the model, except the projections that `min_cosine` needs in float.

        `samples` is the calibration set. `min_cosine` bounds the mean chunk cosine and, through
        `_TAIL_ERROR_RATIO`, the minimum.
        """
        runner = self._runner
        with TemporaryDirectory(dir=runner.directory) as probe_directory:
            fp32_pooled, int8_pooled, errors = self._quantize_all(samples, Path(probe_directory))
            measure_projections = partial(self._measure_projections, Path(probe_directory))
            selector = FloatSelector(errors, self._projections, measure_projections)
            cosines = self._compute_output_cosines(int8_pooled, fp32_pooled)
            tail_fraction = _FIRST_TAIL_FRACTION
            while min_cosine > 0 and selector.has_candidates():
                if cosines.mean() < min_cosine:
                    # Each round costs a full pass, so select enough to cover the excess error.
                    error_fraction = 1 - _ERROR_MARGIN * (1 - min_cosine) / (1 - cosines.mean())
                elif 1 - cosines.min() > _TAIL_ERROR_RATIO * (1 - min_cosine):
                    error_fraction, tail_fraction = tail_fraction, 2 * tail_fraction
                else:
                    break
                for name in selector.select_worst(error_fraction):
                    if selector.is_whole_stage(name):
                        runner.set_precision(name, int8=False)
                    else:
                        runner.files[name].remove_matrices(chain(*selector.selected[name]))
                description = f"Checking with {len(selector.list_names())} in float"
                cosines = self._compute_output_cosines(
                    runner.run(self._check_samples, description), fp32_pooled
                )
        return QuantizationAccuracy(
            float(cosines.mean()), float(cosines.min()), selector.list_names()
        )

    def create_routing(self, window: int, min_cosine: float) -> FloatRouting | None:
        """After `quantize`, return the float routing that `min_cosine` needs at this `window`."""
        min_chunk_cosine = 1 - _TAIL_ERROR_RATIO * (1 - min_cosine)
        return self._sink_detector.create_routing(self._runner, window, min_chunk_cosine)

    def _quantize_all(
        self, samples: Sequence[TokenSequence], probe_directory: Path
    ) -> tuple[FloatArray, FloatArray, dict[str, float]]:
        """Return the check samples' pooled values in fp32 and in int8, and each stage's error.

        Each stage's worst check sample is saved in `probe_directory`, with its fp32 hidden states.
        """
        runner, check_samples = self._runner, self._check_samples
        hidden_states = runner.create_initial_states(samples)
        fp32_states = int8_states = runner.create_initial_states(check_samples)
        errors = {}
        for stage in runner.iter_stages("Calibrating"):
            if stage is runner.stages[-1]:  # pooling and projection stay in float
                run_stage = runner.load_stage(stage)
                fp32_states = run_stage(check_samples, fp32_states, None)
                int8_states = run_stage(check_samples, int8_states, None)
                continue
            hidden_states, expected = self._quantize_stage(
                stage, samples, hidden_states, fp32_states
            )
            run_stage = runner.load_stage(stage)
            isolated_states = run_stage(check_samples, fp32_states, None)
            int8_states = run_stage(check_samples, int8_states, None)
            del run_stage
            expected_means = list(map(_compute_chunk_means, check_samples, expected))
            chunk_errors = list(
                map(_compute_chunk_errors, check_samples, isolated_states, expected_means)
            )
            errors[stage.name] = float(np.concatenate(chunk_errors).mean())
            worst_index = np.argmax([sample_errors.sum() for sample_errors in chunk_errors])
            np.savez(
                probe_directory / stage.name,
                worst_index,
                fp32_states[worst_index],
                expected_means[worst_index],
            )
            self._sink_detector.observe_stage(expected)
            fp32_states = expected
        return np.concatenate(fp32_states), np.concatenate(int8_states), errors

    def _quantize_stage(
        self,
        stage: Stage,
        samples: Sequence[TokenSequence],
        hidden_states: HiddenStates,
        check_hidden_states: HiddenStates,
    ) -> tuple[HiddenStates, HiddenStates]:
        """Quantize `stage`, and return its fp32 outputs for the calibration and check samples."""
        statistics = InputStatistics()
        run_stage = self._runner.load_stage(stage)
        results = (
            run_stage(samples, hidden_states, statistics.observe),
            run_stage(self._check_samples, check_hidden_states, None),
        )
        del run_stage
        statistics.quantize_into(self._runner.set_precision(stage.name, int8=True))
        self._projections[stage.name] = statistics.list_projections()
        return results

    def _measure_projections(self, probe_directory: Path, stage_name: str) -> list[float]:
        """Return the stage's output error with each of its projections alone in int8."""
        runner = self._runner
        stage = next(stage for stage in runner.stages if stage.name == stage_name)
        with np.load(probe_directory / f"{stage_name}.npz") as probe:
            sample_index, hidden_states, expected_means = probe.values()
        sample, matrices = self._check_samples[sample_index], runner.files[stage_name].matrices
        probe_file = WeightFile(runner.directory, "probe", int8=True)
        errors = []
        for projection in self._projections[stage_name]:
            probe_file.matrices = {weight.name: matrices[weight.name] for weight in projection}
            [actual] = runner.load_stage(stage, probe_file)([sample], [hidden_states], None)
            errors.append(float(_compute_chunk_errors(sample, actual, expected_means).mean()))
        probe_file.delete()
        return errors

    def _compute_output_cosines(self, int8_pooled: FloatArray, fp32_pooled: FloatArray) -> Array:
        if self._runner.architecture.head == "tanh":
            return compute_cosines(np.tanh(int8_pooled), np.tanh(fp32_pooled))
        return compute_cosines(int8_pooled, fp32_pooled)


def _compute_chunk_means(sample: TokenSequence, hidden_states: FloatArray) -> Array:
    """Return chunk means of L2-normalized states: some tokens have 100 times the usual norm."""
    normalized = normalize_vectors(hidden_states)
    return np.array([normalized[start:end].mean(axis=0) for start, end in sample.spans])


def _compute_chunk_errors(
    sample: TokenSequence, hidden_states: FloatArray, expected_means: Array
) -> Array:
    return 1 - compute_cosines(_compute_chunk_means(sample, hidden_states), expected_means)
