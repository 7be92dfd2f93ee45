"""Detect attention sinks among a document's own tokens, and derive the float routing from them.

Such tokens compete to become sinks, and quantization noise can change the winner of a near-tie.
A sink's final state is unrelated to an ordinary token's, so one change dominates a short chunk.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from latechunk.core.batch import TokenSequence
from latechunk.core.vectors import compute_cosines
from latechunk.utils.array_types import Array
from latechunk_export.calibration.layerwise_runner import HiddenStates, LayerwiseRunner
from latechunk_export.targets.cpu.routing import FloatRouting

_SINK_NORM_RATIO = 10  # of a sink's hidden state to the median of its sequence
_SINK_COVERAGE = 0.9  # the routed stages produce this fraction of all sinks
_MAX_CHUNK_TOKENS = 32
# Most longer windows contain a short chunk, so routing would cost almost as much as a float export.
_MAX_WINDOW = 256


class SinkDetector:
    """Records the stage at which each chunk token of `samples` becomes a sink."""

    def __init__(self, samples: Sequence[TokenSequence]) -> None:
        self._samples = samples
        self._is_sink = [np.zeros(len(sample.ids), bool) for sample in samples]
        self._sink_counts: list[int] = []
        self._hidden_states: HiddenStates = []

    def observe_stage(self, hidden_states: HiddenStates) -> None:
        """Take the float output of the next stage before pooling."""
        self._hidden_states = hidden_states
        for is_sink, states in zip(self._is_sink, hidden_states, strict=True):
            norms = np.linalg.norm(states, axis=1)
            is_sink |= norms > _SINK_NORM_RATIO * np.median(norms)
        self._sink_counts.append(sum(map(len, self._list_chunk_sinks())))

    def create_routing(
        self, runner: LayerwiseRunner, window: int, min_chunk_cosine: float
    ) -> FloatRouting | None:
        """Return the routing for chunks that one sink can take below `min_chunk_cosine`, if any."""
        if window > _MAX_WINDOW or not any(self._sink_counts):
            return None
        is_at_risk = self._measure_sink_cosines(runner) < min_chunk_cosine
        if not is_at_risk.any():
            return None
        last_stage = np.searchsorted(self._sink_counts, _SINK_COVERAGE * self._sink_counts[-1])
        return FloatRouting(int(last_stage) + 1, int(np.flatnonzero(is_at_risk)[-1]) + 1, window)

    def _list_chunk_sinks(self) -> list[Array]:
        """Return each sample's sink positions, without those that do not depend on the text."""
        positions = []
        for sample, is_sink in zip(self._samples, self._is_sink, strict=True):
            is_chunk_token = np.zeros_like(is_sink)
            for start, end in sample.spans:
                is_chunk_token[max(start, 1) : end] = end - start < len(sample.ids)
            positions.append(np.flatnonzero(is_sink & is_chunk_token))
        return positions

    def _measure_sink_cosines(self, runner: LayerwiseRunner) -> Array:
        """Return, for chunks of 1, 2, ... tokens, the minimum cosine after one becomes a sink.

        Each chunk consists of the ordinary tokens nearest to an observed sink.
        """
        token_samples = [
            replace(sample, spans=np.arange(len(sample.ids))[:, None] + [0, 1])
            for sample in self._samples
        ]
        token_vectors = runner.load_stage(runner.stages[-1])(
            token_samples, self._hidden_states, None
        )
        cosines = []
        for vectors, is_sink, positions in zip(
            token_vectors, self._is_sink, self._list_chunk_sinks(), strict=True
        ):
            ordinary = np.flatnonzero(~is_sink)
            for position in positions if len(ordinary) >= _MAX_CHUNK_TOKENS else ():
                nearest = ordinary[np.argsort(abs(ordinary - position), stable=True)]
                sums = vectors[nearest[:_MAX_CHUNK_TOKENS]].cumsum(axis=0)
                sums_with_sink = sums - vectors[nearest[0]] + vectors[position]
                cosines.append(compute_cosines(sums, sums_with_sink))
        return np.array(np.min(cosines, axis=0, initial=1), ndmin=1)
