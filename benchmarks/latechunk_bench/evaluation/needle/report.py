"""The needle test's metrics, by length, category, form and expansion."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from sklearn.metrics import roc_auc_score

from latechunk.utils.serialization import to_stored
from latechunk_bench.evaluation.needle.trials import Trial
from latechunk_bench.reporting.report import Report, Table

_BREAKDOWNS = ("length", "category", "form", "expansion")
_PLOTTED_METRICS = ("Normalised similarity", "Comparative ratio", "AUC")


def compute_needle_metrics(trials: Sequence[Trial]) -> dict[str, float | None]:
    """Return the aggregate metrics of `trials`. An undefined metric is `None`."""
    scores, controls, needle_scores, positions = np.array(
        [(trial.score, trial.control_score, trial.needle_score, trial.position) for trial in trials]
    ).T
    separation = scores.mean() - controls.mean()
    pooled_std = np.sqrt((scores.var() + controls.var()) / 2)
    covariance = np.mean((scores - scores.mean()) * (positions - positions.mean()))
    thirds = {
        "Start": positions < 1 / 3 - 1e-9,
        "Middle": abs(positions - 0.5) <= 1 / 6 + 1e-9,
        "End": positions > 2 / 3 + 1e-9,
    }
    labels = np.repeat([1, 0], len(trials))
    normalized = float(np.mean(scores / needle_scores)) if needle_scores.all() else None
    return {
        "Normalised similarity": normalized,
        "Comparative ratio": float(np.mean(np.sign(scores - controls)) + 1) / 2,
        "Separation": float(separation),
        "Effect size": _compute_ratio(separation, pooled_std),
        "AUC": float(roc_auc_score(labels, np.concatenate([scores, controls]))),
        "Correlation": _compute_ratio(covariance, scores.std() * positions.std()),
        "Slope": _compute_ratio(covariance, positions.var()),
        **{name: _compute_ratio(scores[mask].sum(), mask.sum()) for name, mask in thirds.items()},
    }


def build_needle_report(summary: list[str], trials: Sequence[Trial]) -> Report:
    """Build the report of `trials`, with the lines of `summary` as its header."""
    data: dict[str, Any] = {"summary": summary}
    tables = []
    for name in _BREAKDOWNS:
        groups = defaultdict(list)
        for trial in trials:
            # Literal needles and expanded questions are easier, so other tables exclude them.
            if (name == "form" or trial.form == trials[0].form) and (
                name == "expansion" or not trial.expansion
            ):
                groups[trial.condition, to_stored(trial)[name]].append(trial)
        measured = [(*key, compute_needle_metrics(group)) for key, group in sorted(groups.items())]
        data[name] = [
            {"condition": condition, name: value, **metrics}
            for condition, value, metrics in measured
        ]
        rows = [
            [
                condition,
                str(value),
                *("" if metric is None else f"{metric:.3f}" for metric in metrics.values()),
            ]
            for condition, value, metrics in measured
        ]
        tables.append(Table(f"By {name}", ["Condition", name.title(), *measured[0][2]], rows, 2))
    data["trials"] = [to_stored(trial) for trial in trials]
    plots = [
        (metric, partial(_plot_by_length, data["length"], metric)) for metric in _PLOTTED_METRICS
    ]
    return Report("latechunk eval needle", summary, tables, plots, data)


def _plot_by_length(rows: list[dict[str, Any]], metric: str, axes: Axes) -> None:
    for condition in dict.fromkeys(row["condition"] for row in rows):
        series = [row for row in rows if row["condition"] == condition]
        axes.semilogx(
            [row["length"] for row in series],
            [row[metric] for row in series],
            "o-",
            base=2,
            label=condition,
        )
    lengths = sorted({row["length"] for row in rows})
    axes.set_xticks(lengths, list(map(str, lengths)))
    axes.set(xlabel="tokens", ylabel=metric)


def _compute_ratio(numerator: float, denominator: float) -> float | None:
    return float(numerator / denominator) if denominator > 1e-12 else None
