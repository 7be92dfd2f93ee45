"""Choose which projections stay in float, the one with the largest quantization error first.

A projection is a group of matrices that read one input, such as an MLP's gate and up. They share
one activation quantizer, so they are in int8 together or not at all.
"""

import heapq
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from latechunk_export.checkpoint import Weight

Projection = Sequence[Weight]

_LAYER_PREFIX = re.compile(r".*?\.\d+\.")
_PARAMETER_SUFFIX = re.compile(r"\.(parametrizations\.)?weight.*")


@dataclass(frozen=True, order=True)
class _Candidate:
    """A whole stage, or one projection of it. The largest error sorts first."""

    negated_error: float
    stage_name: str
    projection: Projection | None = field(default=None, compare=False)


class FloatSelector:
    """Best-first search: a layer's projections are measured only once it is the worst candidate.

    Args:
        stage_errors: The error that each stage adds when all of it is in int8.
        projections: The projections of each stage. The embedding has none, and is selected whole.
        measure_projections: Returns a stage's error with each of its projections alone in int8.
    """

    def __init__(
        self,
        stage_errors: Mapping[str, float],
        projections: Mapping[str, Sequence[Projection]],
        measure_projections: Callable[[str], Sequence[float]],
    ) -> None:
        self.selected: dict[str, list[Projection]] = {}
        self._projections, self._measure_projections = projections, measure_projections
        self._heap = sorted(_Candidate(-error, name) for name, error in stage_errors.items())

    def has_candidates(self) -> bool:
        """Return whether any stage or projection is still in int8."""
        return bool(self._heap)

    def select_worst(self, error_fraction: float) -> set[str]:
        """Select one or more candidates that cover `error_fraction` of the remaining error.

        Returns the names of the stages that changed.
        """
        excess_error = -error_fraction * sum(candidate.negated_error for candidate in self._heap)
        changed_stages: set[str] = set()
        while self._heap and (excess_error > 0 or not changed_stages):
            worst = heapq.heappop(self._heap)
            if worst.projection is None and self._projections[worst.stage_name]:
                self._push_projections(worst)
                continue
            selected = self.selected.setdefault(worst.stage_name, [])
            selected += [worst.projection] if worst.projection else []
            changed_stages.add(worst.stage_name)
            excess_error += worst.negated_error
        return changed_stages

    def is_whole_stage(self, stage_name: str) -> bool:
        """Return whether every projection of `stage_name` is selected."""
        return len(self.selected[stage_name]) == len(self._projections[stage_name])

    def list_names(self) -> list[str]:
        """Return the selection, such as `layer-00` (whole) or `layer-01/mlp.gate_proj+up_proj`."""
        names = []
        for stage_name, projections in self.selected.items():
            if self.is_whole_stage(stage_name):
                names.append(stage_name)
            else:
                names += [
                    f"{stage_name}/{_format_projection(projection)}" for projection in projections
                ]
        return sorted(names)

    def _push_projections(self, stage: _Candidate) -> None:
        """Split the error of `stage` between its projections, in proportion to their errors."""
        errors = [max(error, 1e-12) for error in self._measure_projections(stage.stage_name)]
        for projection, error in zip(self._projections[stage.stage_name], errors, strict=True):
            negated_error = stage.negated_error * error / sum(errors)
            heapq.heappush(self._heap, _Candidate(negated_error, stage.stage_name, projection))


def _format_projection(projection: Projection) -> str:
    first, *others = dict.fromkeys(
        _PARAMETER_SUFFIX.sub("", _LAYER_PREFIX.sub("", weight.key, count=1))
        for weight in projection
    )
    return "+".join([first, *(name.rpartition(".")[2] for name in others)])
