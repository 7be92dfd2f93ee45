"""The text before a report's tables: the conclusions, the warnings, and what was run."""

from collections.abc import Iterator

from latechunk_bench.performance import sizing
from latechunk_bench.performance.load_generator import find_max_rate
from latechunk_bench.performance.report.formatting import (
    LOW_SAMPLE_MARK,
    format_latency,
    format_number,
)
from latechunk_bench.performance.results import (
    MIN_SAMPLE_COUNTS,
    BenchmarkResults,
    LoadPoint,
    RunInfo,
)


def format_conclusions(results: BenchmarkResults) -> list[str]:
    """Return each service's rate at its p99, its document throughput and its replica count."""
    return [*_format_rates(results), *_format_throughputs(results), *_format_replicas(results)]


def format_summary(results: BenchmarkResults) -> list[str]:
    """Return the warnings, then the date, command, model and machine of `results`."""
    machine, model, rates, run = results.machine, results.model, results.rates, results.run
    lines = [f"Warning: {warning}" for warning in _iter_warnings(results)]
    if run.date:
        lines += [f"Date: {run.date}", f"Command: {run.command}"]
    device = f" ({model['precision']}, on {model['device']})" if "device" in model else ""
    hardware = f"{machine['cpu']} ({', '.join(machine['features'])})"
    lines += [
        f"Model: {model['name']}{device}",
        f"Client machine: {hardware}"
        if run.is_client_only
        else f"Machine: {hardware}, {machine['threads']} threads",
        *machine.get("gpus", []),
    ]
    if rates:
        lines.append(
            f"Measured peak rates: int8 {rates['int8'] / 1e9:,.0f} GOP/s, "
            f"float {rates['float'] / 1e9:,.0f} GFLOP/s, memory {rates['read'] / 1e9:,.1f} GB/s"
        )
    return lines


def _format_rates(results: BenchmarkResults) -> Iterator[str]:
    for name, points in results.group_load_points().items():
        yield f"{name} on {points[0].workload}: {_format_rate(points, results.run)}"


def _format_rate(points: list[LoadPoint], run: RunInfo) -> str:
    if run.max_p99_ms:
        max_rate = find_max_rate(points, run.max_p99_ms / 1000)
        limit = f"p99 within {run.max_p99_ms:g} ms"
        if max_rate is None:
            min_rate = min((point.rate for point in points if point.rate), default=None)
            rate = f"{format_number(min_rate)} requests/s" if min_rate else "any rate"
            return f"did not sustain {rate} with a {limit}"
        point = next(point for point in points if point.rate == max_rate)
        is_lower_bound = max_rate == max(point.rate or 0 for point in points)
        return (
            f"{'at least ' * is_lower_bound}{format_number(max_rate)} requests/s with a {limit} "
            f"({_format_p99(point)})"
        )
    point = max(points, key=lambda point: point.requests_per_second)
    if not point.latency:
        return "no request succeeded"
    return f"{format_number(point.requests_per_second)} requests/s at a p99 of {_format_p99(point)}"


def _format_p99(point: LoadPoint) -> str:
    p99 = format_latency(point.latency, "p99", point.sample_count)
    return f"{p99} ms over {point.sample_count:,} requests"


def _format_throughputs(results: BenchmarkResults) -> Iterator[str]:
    workloads = sizing.select_corpus_workloads(results)
    for name, hours_per_token in sizing.estimate_corpus_hours(results, 1).items():
        throughput = format_number(1 / (3600 * hours_per_token))
        yield f"{name} on {', '.join(workloads[name])}: {throughput} tokens/s"


def _format_replicas(results: BenchmarkResults) -> Iterator[str]:
    token_count, deadline_hours = results.run.corpus_tokens, results.run.deadline_hours
    if not (token_count and deadline_hours):
        return
    hours = sizing.estimate_corpus_hours(results, token_count)
    for name in results.list_services():
        if name not in hours:
            yield f"{name}: no replica estimate, because its document workloads were not timed"
            continue
        count = sizing.count_replicas(hours[name], deadline_hours)
        yield (
            f"{name}: {count:,} replica{'s' * (count != 1)} for {token_count:,.0f} tokens in "
            f"{deadline_hours:g} hours"
        )


def _iter_warnings(results: BenchmarkResults) -> Iterator[str]:
    yield from results.run.warnings
    for row in results.rows:
        if row.note:
            yield f"{row.implementation} on {row.workload}: {row.note}"
    for name, points in results.group_load_points().items():
        if error_count := sum(point.error_count for point in points):
            yield f"{name} failed {error_count:,} requests of the load test"
    sample_counts = [row.sample_count for row in results.get_timed_rows()]
    sample_counts += [point.sample_count for point in results.load_points]
    if any(count and count < MIN_SAMPLE_COUNTS["p99"] for count in sample_counts):
        minimums = ", ".join(f"{count} for {name}" for name, count in MIN_SAMPLE_COUNTS.items())
        yield (
            f"{LOW_SAMPLE_MARK} marks a percentile of too few samples (the minimum is {minimums}). "
            "Increase --seconds or --repeats."
        )
