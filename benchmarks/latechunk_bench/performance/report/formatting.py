"""Format the numbers of a report."""

from latechunk_bench.performance.results import MIN_SAMPLE_COUNTS

LOW_SAMPLE_MARK = "*"


def format_number(value: float | None) -> str:
    """Return `value` with at least three significant digits, or "" for None."""
    if value is None:
        return ""
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def format_latency(latency: dict[str, float], percentile: str, sample_count: int | None) -> str:
    """Return `percentile` of `latency` in milliseconds, marked if `sample_count` is too low."""
    if not latency:
        return ""
    is_low = sample_count is not None and sample_count < MIN_SAMPLE_COUNTS[percentile]
    return format_number(latency[percentile] * 1000) + LOW_SAMPLE_MARK * is_low
