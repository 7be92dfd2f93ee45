"""Format a retrieval evaluation as tables, plots and JSON."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from latechunk.utils.serialization import to_stored
from latechunk_bench.evaluation.comparison import MetricDifference
from latechunk_bench.evaluation.dataset import Dataset
from latechunk_bench.evaluation.metrics import AMONG_DECOYS, CHUNK_NDCG, DOCUMENT_NDCG
from latechunk_bench.evaluation.retrieval import EvaluationRun, RunConfig
from latechunk_bench.reporting.report import Plot, Report, Table

_ConfigGetter = Callable[[RunConfig], Any]

# For each sweep: the getter of the series name, the getter of x, and the x-axis label.
_SWEEPS: dict[str, tuple[_ConfigGetter, _ConfigGetter, str]] = {
    "storage": (lambda config: config.dtype, lambda config: config.vector_bytes, "Bytes"),
    "chunk size": (lambda config: config.condition, lambda config: config.chunk_size, "Chunk size"),
    "window": (lambda config: config.condition, lambda config: config.window, "Window"),
}


def get_primary_metric(run: EvaluationRun) -> str:
    """Return the primary metric of `run`: chunk nDCG if it has one, or else document nDCG."""
    return CHUNK_NDCG if CHUNK_NDCG in run.scores else DOCUMENT_NDCG


def build_retrieval_report(
    dataset: Dataset,
    models: list[str],
    runs: list[EvaluationRun],
    differences: list[MetricDifference],
) -> Report:
    """Build the report of `runs` on `dataset`. `models` has a description of each model."""
    conditions, base = [run for run in runs if run.sweep == "conditions"], runs[0].config
    metrics = list(dict.fromkeys(metric for run in conditions for metric in run.scores))
    names = [run.config.condition for run in conditions]
    rows = [
        [metric, *(_format_points(run.compute_mean(metric)) for run in conditions)]
        for metric in metrics
    ]
    tables = [Table("By condition, in points", ["Metric", *names], rows)]
    plots: list[Plot] = [("By condition", partial(_plot_conditions, conditions, metrics))]
    tables += _build_kind_tables(dataset, conditions)

    sweep_metrics = [
        metric for metric in metrics if metric.endswith("@10") or metric == AMONG_DECOYS
    ]
    for sweep, (get_series, get_x, x_label) in _SWEEPS.items():
        if sweep_runs := [run for run in runs if run.sweep == sweep]:
            rows = [
                [
                    str(get_series(run.config)),
                    str(run.config.dimensions),
                    str(get_x(run.config)),
                    str(run.chunk_count),
                    *(_format_points(run.compute_mean(metric)) for metric in sweep_metrics),
                ]
                for run in sweep_runs
            ]
            tables.append(
                Table(f"By {sweep}", ["", "Dimensions", x_label, "Chunks", *sweep_metrics], rows)
            )
            plots.append(
                (f"By {sweep}", partial(_plot_sweep, sweep_runs, get_primary_metric(runs[0])))
            )
    if differences:
        tables.append(_build_difference_table(differences))

    data = {
        "dataset": dataset.name,
        "models": models,
        "queries": [query.id for query in dataset.queries],
        "runs": [_serialize_run(run) for run in runs],
        "differences": [to_stored(difference) for difference in differences],
    }
    summary = [models[0], base.format_summary(), *models[1:], *_describe_dataset(dataset)]
    return Report("latechunk eval", summary, tables, plots, data)


def _build_difference_table(differences: list[MetricDifference]) -> Table:
    rows = []
    for difference in differences:
        means = difference.model, difference.baseline
        deltas = difference.model - difference.baseline, difference.low, difference.high
        delta_cells = [f"{100 * delta:+.2f}" for delta in deltas]
        rows.append([difference.metric, *map(_format_points, means), *delta_cells])
    columns = ["Metric", "Model", "Baseline", "Difference", "95% CI low", "95% CI high"]
    return Table("Comparison with the baseline (paired bootstrap)", columns, rows)


def _describe_dataset(dataset: Dataset) -> Iterable[str]:
    queries = dataset.queries
    yield f"{dataset.name}: {len(dataset.contents):,} documents, {len(queries):,} queries"
    judged_ids = {gold.document for query in queries for gold in query.gold}
    if missing := judged_ids - dataset.document_indices.keys():
        yield f"Judged documents that are not in the corpus, and count as misses: {len(missing):,}"
    unlabeled_count = sum(not any(gold.evidence for gold in query.gold) for query in queries)
    if 0 < unlabeled_count < len(queries):
        yield f"{unlabeled_count:,} queries have no evidence, and are excluded from its metrics."
    if chances := [1 / (1 + len(query.decoys)) for query in queries if query.decoys]:
        yield f"Chance among decoys is {_format_points(float(np.mean(chances)))}."


def _build_kind_tables(dataset: Dataset, runs: list[EvaluationRun]) -> Iterable[Table]:
    kinds = np.array([query.kind for query in dataset.queries])
    for metric in (get_primary_metric(runs[0]), AMONG_DECOYS) if len(set(kinds)) > 1 else ():
        if scored_runs := [run for run in runs if metric in run.scores]:
            rows = [
                [
                    kind,
                    *(
                        _format_points(_compute_valid_mean(run.scores[metric][kinds == kind]))
                        for run in scored_runs
                    ),
                ]
                for kind in dict.fromkeys(kinds.tolist())
            ]
            yield Table(
                f"{metric} by kind", ["Kind", *(run.config.condition for run in scored_runs)], rows
            )


def _plot_conditions(runs: list[EvaluationRun], metrics: list[str], axes: Axes) -> None:
    bar_width = 0.8 / len(runs)
    for index, run in enumerate(runs):
        positions = np.arange(len(metrics)) - 0.4 + (index + 0.5) * bar_width
        axes.bar(
            positions,
            [100 * run.compute_mean(metric) for metric in metrics],
            bar_width,
            label=run.config.condition,
        )
    axes.set_xticks(range(len(metrics)), metrics, rotation=30, ha="right")
    axes.set(ylabel="points")


def _plot_sweep(runs: list[EvaluationRun], metric: str, axes: Axes) -> None:
    get_series, get_x, x_label = _SWEEPS[runs[0].sweep]
    x_values = sorted({get_x(run.config) for run in runs}, key=lambda x: (isinstance(x, int), x))
    for name in dict.fromkeys(get_series(run.config) for run in runs):
        series_runs = (run for run in runs if get_series(run.config) == name)
        points = sorted(
            (x_values.index(get_x(run.config)), 100 * run.compute_mean(metric))
            for run in series_runs
        )
        axes.plot(*zip(*points, strict=True), "o-", label=name)
    axes.set_xticks(range(len(x_values)), list(map(str, x_values)))
    axes.set(xlabel=x_label, ylabel=metric)


def _serialize_run(run: EvaluationRun) -> dict[str, Any]:
    return {
        "sweep": run.sweep,
        **to_stored(run.config),
        "chunks": run.chunk_count,
        "means": {metric: run.compute_mean(metric) for metric in run.scores},
        "by_query": {
            metric: [None if np.isnan(value) else round(value, 5) for value in values.tolist()]
            for metric, values in run.scores.items()
        },
    }


def _compute_valid_mean(values: Any) -> float:
    valid = values[~np.isnan(values)]
    return float(valid.mean()) if len(valid) else np.nan


def _format_points(fraction: float) -> str:
    return "" if np.isnan(fraction) else f"{100 * fraction:.1f}"
