"""Build the tables of the terminal and HTML reports."""

import json
from collections.abc import Iterator

from latechunk_bench.performance.report.formatting import format_latency, format_number
from latechunk_bench.performance.report.summary import format_conclusions, format_summary
from latechunk_bench.performance.results import (
    ENDPOINT,
    FP32_REFERENCE,
    LATECHUNK_GRPC,
    LATECHUNK_NAMES,
    PERCENTILES,
    BenchmarkResults,
    WorkloadResult,
)
from latechunk_bench.reporting.report import Report, Table

_PERCENTILES = [f"p{percentile}" for percentile in PERCENTILES]

# Metric and operator names are keys in stored runs, so their wording is changed only for display.
_DISPLAY_TERMS = {
    "a refusal": "a rejected request",
    "useful throughput": "goodput",
    ": products": ": matmul",
    "quantising": "quantization",
    " a second": " per second",
}


def format_label(key: str) -> str:
    """Return the display label of the stored metric or operator name `key`."""
    for stored_term, display_term in _DISPLAY_TERMS.items():
        key = key.replace(stored_term, display_term)
    return key


def build_tables(results: BenchmarkResults) -> list[Table]:
    """Return the non-empty tables of `results`."""
    tables = [
        _build_endpoint_table(results),
        _build_throughput_table(results),
        _build_speedup_table(results),
        _build_load_table(results),
        _build_profile_table(results),
        _build_metrics_table(results),
        _build_workload_table(results),
        _build_settings_table(results),
    ]
    return [table for table in tables if table.rows]


def create_report(results: BenchmarkResults) -> Report:
    """Return the conclusions, summary and tables of `results`, without plots."""
    return Report(
        "latechunk bench",
        format_summary(results),
        build_tables(results),
        conclusions=format_conclusions(results),
    )


def _build_endpoint_table(results: BenchmarkResults) -> Table:
    rows = [
        [
            row.workload,
            row.implementation,
            format_number(row.throughput),
            format_number(endpoint_row.throughput),
            f"{row.throughput / endpoint_row.throughput:.2f}x",
        ]
        for endpoint_row in results.get_timed_rows()
        if endpoint_row.implementation == ENDPOINT
        for row in results.get_timed_rows(endpoint_row.workload)
        if row.implementation in LATECHUNK_NAMES
    ]
    columns = ["Workload", "Implementation", "Tokens/s", "Endpoint tokens/s", "Speedup"]
    return Table("Comparison with the endpoint", columns, rows, label_column_count=2)


def _build_throughput_table(results: BenchmarkResults) -> Table:
    columns = ["Workload", "Implementation", "Tokens/s", "Spread", "Runs", "Chunks/s", "Texts/s"]
    columns += [*(f"{p} ms" for p in _PERCENTILES), "Peak MB", "GPU MB", "Cosine"]
    rows = [
        [
            row.workload,
            row.implementation,
            format_number(row.throughput),
            f"{row.spread:.0%}" if len(row.seconds) > 1 else "",
            str(len(row.seconds)),
            format_number(row.chunk_count / row.median_seconds),
            format_number(row.document_count / row.median_seconds),
            *_format_latencies(row.latency, row.sample_count),
            format_number(row.peak_bytes and row.peak_bytes / 1e6),
            format_number(row.gpu_bytes and row.gpu_bytes / 1e6),
            "" if row.cosine is None else f"{row.cosine:.5f}",
        ]
        for row in results.get_timed_rows()
    ]
    return Table("Throughput and request latency", columns, rows, label_column_count=2)


def _build_speedup_table(results: BenchmarkResults) -> Table:
    def format_row(row: WorkloadResult) -> list[str]:
        best_baseline = results.find_best_baseline(row.workload)
        fp32_row = next(
            (
                other
                for other in results.get_timed_rows(row.workload)
                if other.implementation == FP32_REFERENCE
            ),
            None,
        )
        return [
            row.workload,
            row.implementation,
            best_baseline.implementation if best_baseline else "",
            *(
                f"{row.throughput / baseline.throughput:.2f}x" if baseline else ""
                for baseline in (best_baseline, fp32_row)
            ),
            f"{row.roofline_seconds / row.median_seconds:.0%}" if row.roofline_seconds else "",
            format_number(row.roofline_seconds and row.token_count / row.roofline_seconds),
        ]

    rows = [
        format_row(row) for row in results.get_timed_rows() if row.implementation in LATECHUNK_NAMES
    ]
    columns = ["Workload", "Implementation", "Best baseline", "Speedup", "Speedup over fp32"]
    columns += ["% of roofline", "Roofline tokens/s"]
    return Table(
        "Comparison with baselines and the roofline",
        columns,
        [other for other in rows if any(other[2:])],
        label_column_count=3,
    )


def _build_load_table(results: BenchmarkResults) -> Table:
    columns = ["Workload", "Implementation", "Load", "Requests", "Rejected", "Errors"]
    columns += ["Requests/s", "Tokens/s"]
    rows = [
        [
            point.workload,
            point.implementation or LATECHUNK_GRPC,
            f"{point.client_count} clients"
            if point.client_count
            else f"{format_number(point.rate)} requests/s",
            str(point.request_count),
            str(point.rejected_count),
            str(point.error_count),
            format_number(point.requests_per_second),
            format_number(point.tokens_per_second),
            *_format_latencies(point.latency, point.sample_count),
        ]
        for point in results.load_points
    ]
    return Table(
        "Load test", [*columns, *(f"{p} ms" for p in _PERCENTILES)], rows, label_column_count=3
    )


def _build_profile_table(results: BenchmarkResults) -> Table:
    profiles = results.profile
    operators = dict.fromkeys(operator for fractions in profiles.values() for operator in fractions)
    rows = [
        [
            format_label(operator),
            *(f"{fractions.get(operator, 0):.1%}" for fractions in profiles.values()),
        ]
        for operator in operators
    ]
    return Table("Time by operator", ["Operator", *profiles], rows)


def _build_metrics_table(results: BenchmarkResults) -> Table:
    load_times = {
        f"Load time of {name}, seconds": value for name, value in results.load_seconds.items()
    }
    rows = [
        [format_label(name), format_number(value) or "none"]
        for name, value in (load_times | results.metrics).items()
    ]
    return Table("Other metrics", ["Metric", "Value"], rows)


def _build_workload_table(results: BenchmarkResults) -> Table:
    rows = [list(item) for item in results.run.workloads.items()]
    return Table("Workloads", ["Workload", "Content"], rows, label_column_count=2)


def _build_settings_table(results: BenchmarkResults) -> Table:
    rows = [
        [implementation, name, value if isinstance(value, str) else json.dumps(value)]
        for implementation, settings in results.run.settings.items()
        for name, value in settings.items()
        if value is not None
    ]
    return Table("Settings", ["Implementation", "Setting", "Value"], rows, label_column_count=3)


def _format_latencies(latency: dict[str, float], sample_count: int | None) -> Iterator[str]:
    return (format_latency(latency, name, sample_count) for name in _PERCENTILES)
