"""Render a benchmark's plots and tables as an HTML page."""

from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path

from matplotlib import colormaps
from matplotlib.axes import Axes

from latechunk_bench.performance.report.tables import create_report, format_label
from latechunk_bench.performance.results import BenchmarkResults


def write_html_report(results: BenchmarkResults, path: Path) -> None:
    """Write `results` to `path` as a self-contained page."""
    plots = [
        ("Throughput", _plot_throughput, results.get_timed_rows()),
        ("Latency under load", _plot_latency, results.group_load_points()),
        ("Time by operator", _plot_operators, results.profile),
    ]
    versions = ", ".join(
        f"{name} {version}" for name, version in results.machine["versions"].items()
    )
    bound_plots = [(title, partial(draw, results=results)) for title, draw, data in plots if data]
    report = create_report(results)
    replace(report, summary=[*report.summary, versions], plots=bound_plots).write_html(path)


def _plot_throughput(axes: Axes, results: BenchmarkResults) -> None:
    timed_rows = results.get_timed_rows()
    workloads = list(dict.fromkeys(row.workload for row in timed_rows))
    implementations = list(dict.fromkeys(row.implementation for row in timed_rows))
    bar_width = 0.8 / len(implementations)
    for index, name in enumerate(implementations):
        rows = [row for row in timed_rows if row.implementation == name]
        positions = [
            workloads.index(row.workload) - 0.4 + (index + 0.5) * bar_width for row in rows
        ]
        lower_errors = [row.throughput - row.token_count / max(row.seconds) for row in rows]
        upper_errors = [row.token_count / min(row.seconds) - row.throughput for row in rows]
        axes.bar(
            positions,
            [row.throughput for row in rows],
            bar_width,
            yerr=[lower_errors, upper_errors],
            label=name,
        )
    rooflines = {
        workloads.index(row.workload): row.token_count / row.roofline_seconds
        for row in timed_rows
        if row.roofline_seconds
    }
    if rooflines:
        ends = [[position + offset for position in rooflines] for offset in (-0.4, 0.4)]
        axes.hlines(list(rooflines.values()), ends[0], ends[1], "black", "dashed", label="roofline")
    axes.set_xticks(range(len(workloads)), workloads)
    axes.set(xlabel="workload", ylabel="tokens/s")


def _plot_latency(axes: Axes, results: BenchmarkResults) -> None:
    for (implementation, all_points), (mode, is_closed_loop) in product(
        results.group_load_points().items(), (("closed loop", True), ("open loop", False))
    ):
        points = [
            point
            for point in all_points
            if point.latency and bool(point.client_count) == is_closed_loop
        ]
        for name in ("p50", "p99") if points else ():
            rates = [point.requests_per_second for point in points]
            axes.plot(
                rates,
                [point.latency[name] * 1000 for point in points],
                "o-" if name == "p99" else "o:",
                label=f"{implementation}, {name}, {mode}",
            )
    axes.set(xlabel="requests/s", ylabel="milliseconds", ylim=(0, None))


def _plot_operators(axes: Axes, results: BenchmarkResults) -> None:
    profiles = results.profile
    left = [0.0] * len(profiles)
    axes.set_prop_cycle(color=colormaps["tab20"](range(20)))
    for operator in dict.fromkeys(name for fractions in profiles.values() for name in fractions):
        fractions = [100 * profile.get(operator, 0) for profile in profiles.values()]
        axes.barh(range(len(profiles)), fractions, left=left, label=format_label(operator))
        left = [a + b for a, b in zip(left, fractions, strict=True)]
    axes.set_yticks(range(len(profiles)), list(profiles))
    axes.set(xlabel="% of time", ylabel="workload")
