"""Queries on benchmark results."""

from latechunk_bench.performance.results import BenchmarkResults, WorkloadResult


def test_best_baseline_is_fastest_above_cosine_threshold():
    def create_row(name, seconds, cosine):
        return WorkloadResult("512", name, 512, 1, 1, [seconds], cosine=cosine)

    rows = [
        create_row("latechunk", 1, 1),
        create_row("inaccurate", 2, 0.98),
        create_row("accurate", 3, 0.99),
        create_row("slow", 4, 1),
    ]
    assert (
        BenchmarkResults({}, {}, rows=rows).find_best_baseline("512").implementation == "accurate"
    )
