"""Compare two models on the same queries with a paired bootstrap."""

from dataclasses import dataclass
from typing import Annotated

import numpy as np
from scipy.stats import bootstrap

from latechunk.utils.serialization import Key
from latechunk_bench.evaluation.metrics import Scores

_RESAMPLE_COUNT = 9999
_MAX_BATCH_ELEMENTS = 2**22


@dataclass(frozen=True)
class MetricDifference:
    """The means of `metric`, and the 95% confidence interval of `model - baseline`."""

    metric: Annotated[str, Key("metric")]
    model: Annotated[float, Key("model")]
    baseline: Annotated[float, Key("baseline")]
    low: Annotated[float, Key("low")]
    high: Annotated[float, Key("high")]

    def exceeds_max_drop(self, points: float) -> bool:
        """Return whether the interval includes a drop of more than `points` percentage points."""
        return 100 * self.low < -points


def compare_scores(model: Scores, baseline: Scores) -> list[MetricDifference]:
    """Return the difference between `model` and `baseline` on each metric that both have."""
    differences = []
    for metric in (name for name in model if name in baseline):
        is_valid = ~np.isnan(model[metric] + baseline[metric])
        model_scores, baseline_scores = model[metric][is_valid], baseline[metric][is_valid]
        low, high = -1.0, 1.0  # a single query gives no interval
        if len(model_scores) > 1:
            low, high = bootstrap(
                [model_scores - baseline_scores],
                np.mean,
                n_resamples=_RESAMPLE_COUNT,
                batch=max(_MAX_BATCH_ELEMENTS // len(model_scores), 1),
                method="percentile",
                rng=np.random.default_rng(0),
            ).confidence_interval
        if len(model_scores):
            differences.append(
                MetricDifference(
                    metric, *map(float, (model_scores.mean(), baseline_scores.mean(), low, high))
                )
            )
    return differences
