import pytest

from latechunk import LatechunkError
from latechunk_bench.performance.report.html import write_html_report
from latechunk_bench.performance.report.regressions import find_regressions
from latechunk_bench.performance.report.tables import create_report
from latechunk_bench.performance.results import BenchmarkResults, LoadPoint, RunInfo, WorkloadResult


def create_results(seconds, workload="512", peak_bytes=1e9, cosine=0.9995, threads=2, name="model"):
    machine = {"cpu": "x", "features": [], "threads": threads, "versions": {}}
    model = {"name": name, "fingerprint": name, "precision": "int8", "device": "cpu"}
    row = WorkloadResult(
        workload, "latechunk", 512, 1, 1, seconds, peak_bytes=peak_bytes, cosine=cosine
    )
    return BenchmarkResults(machine, model, rows=[row])


@pytest.mark.parametrize(
    ("new", "expected"),
    [
        (create_results([1.04] * 3), None),
        (create_results([0.5] * 3), None),
        (create_results([0.9, 1.1, 1.3]), None),
        (create_results([1.1] * 3), "465 tokens/s, down from 512"),
        (create_results([1.0], peak_bytes=1.2e9), "1,200 MB, up from 1,000"),
        (create_results([1.0], cosine=0.998), "cosine 0.99800"),
        (create_results([1.0], cosine=0.0), "cosine 0.00000"),
        (create_results([1.0], cosine=float("nan")), "cosine nan"),
        (create_results([1.0], cosine=None), None),
    ],
)
def test_find_regressions_reports_only_changes_above_threshold(new, expected):
    lines = find_regressions(create_results([1.0] * 3), new)
    assert [expected in line for line in lines] == ([True] if expected else [])


@pytest.mark.parametrize("overrides", [{"workload": "query"}, {"threads": 4}, {"name": "other"}])
def test_find_regressions_rejects_incomparable_runs(overrides):
    with pytest.raises(LatechunkError, match="cannot be compared"):
        find_regressions(create_results([1.0]), create_results([1.0], **overrides))


def test_html_report_escapes_model_name(tmp_path):
    write_html_report(
        create_results([1.0], name="<script>alert(1)</script>"), tmp_path / "page.html"
    )
    assert "&lt;script&gt;alert(1)" in (tmp_path / "page.html").read_text()
    assert "<script>" not in (tmp_path / "page.html").read_text()


def create_point(implementation, rate, p99, request_count=1000):
    latency = {"p50": 0.001, "p95": 0.002, "p99": p99}
    return LoadPoint(
        "query", None, rate, request_count, 0, rate, 0, latency, implementation=implementation
    )


def test_report_opens_with_rate_and_replicas_on_common_workloads():
    results = create_results([0.5])
    results.rows += [
        WorkloadResult("512", "endpoint", 512, 1, 1, [2]),
        WorkloadResult("8192", "latechunk", 8192, 1, 1, [100]),
        WorkloadResult("8192", "endpoint", 8192, 1, 1, note="not timed: it truncates"),
    ]
    results.load_points = [
        create_point("latechunk", 100, 0.02),
        create_point("endpoint", 100, 0.03),
        create_point("latechunk", 200, 0.04),
        create_point("endpoint", 200, 0.06),
    ]
    results.run = RunInfo(max_p99_ms=50, corpus_tokens=36e6, deadline_hours=10)
    report = create_report(results)
    assert report.conclusions == [
        "latechunk on query: at least 200 requests/s with a p99 within 50 ms "
        "(40 ms over 1,000 requests)",
        "endpoint on query: 100 requests/s with a p99 within 50 ms (30 ms over 1,000 requests)",
        "latechunk on 512: 1,024 tokens/s",
        "endpoint on 512: 256 tokens/s",
        "latechunk: 1 replica for 36,000,000 tokens in 10 hours",
        "endpoint: 4 replicas for 36,000,000 tokens in 10 hours",
    ]
    assert report.summary[0] == "Warning: endpoint on 8192: not timed: it truncates"
    assert report.tables[0].rows == [["512", "latechunk", "1,024", "256", "4.00x"]]

    results.run.max_p99_ms = 10
    assert create_report(results).conclusions[0] == (
        "latechunk on query: did not sustain 100 requests/s with a p99 within 10 ms"
    )


@pytest.mark.parametrize(
    ("request_count", "expected"),
    [(4, "1* 2* 3*"), (58, "1 2* 3*"), (298, "1 2 3*"), (299, "1 2 3")],
)
def test_report_marks_percentiles_of_too_few_samples(request_count, expected):
    results = create_results([1.0])
    results.load_points = [create_point("latechunk", 10, 0.003, request_count)]
    report = create_report(results)
    [table] = (table for table in report.tables if table.title == "Load test")
    assert table.rows[0][-3:] == expected.split()
    assert ("too few samples" in report.summary[0]) == ("*" in expected)
    assert ("3* ms" in report.conclusions[0]) == ("*" in expected)
