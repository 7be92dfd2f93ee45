"""`latechunk bench` end to end. No test asserts a speed."""

import json
import re
from functools import cache

import psutil
import pytest

from latechunk_bench.performance import roofline
from latechunk_bench.performance.machine import find_server_pids
from latechunk_bench.performance.results import BenchmarkResults
from latechunk_cli import main
from support import ROOT, TEXTS

QUICK_ARGUMENTS = ["--repeats", "2", "--seconds", "0.2"]


@pytest.fixture(autouse=True, scope="module")
def cached_cpu_rates():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(roofline, "measure_cpu_rates", cache(roofline.measure_cpu_rates))
        yield


def run_bench(output_directory, *arguments):
    assert (
        main(
            [
                "bench",
                *QUICK_ARGUMENTS,
                *map(str, arguments),
                "--json",
                str(output_directory / "run.json"),
            ]
        )
        == 0
    )
    return BenchmarkResults.read(output_directory / "run.json")


def test_bench_compares_bundle_with_baselines_and_triton(models, tmp_path, capsys):
    results = run_bench(
        tmp_path,
        models.get_bundle("modernbert-tiny", "int8"),
        *["--workloads", "query", "300", "short", "--triton", "--profile", "--soak", "40"],
        *["--peers", "torch-int8", "sentence-transformers", "--concurrency", "2", "--p99", "9000"],
        *["--corpus-tokens", "1e12", "--hours", "10", "--html", tmp_path / "run.html"],
    )
    implementations = ["latechunk", "latechunk-grpc", "transformers-fp32", "torch-int8"]
    implementations.append("sentence-transformers")
    assert [row.implementation for row in results.rows] == implementations * 3
    assert sorted(results.load_seconds) == sorted(implementations)
    assert [(row.token_count, row.document_count) for row in results.rows[:10:5]] == [
        (320, 20),
        (900, 3),
    ]
    for row in results.rows:
        assert len(row.seconds) == 2, row.note
        assert row.cosine > (0.9 if "int8" in row.implementation else 0.999)
        assert row.latency["p50"] <= row.latency["p99"]
        assert row.peak_bytes > 50e6
    assert sum(results.profile["300"].values()) == pytest.approx(1)
    assert {"attention", "mlp: products", "pool"} < set(results.profile["300"])
    assert [point.client_count for point in results.load_points] == [2, *[None] * 5]
    assert not any(point.error_count for point in results.load_points)
    hours = results.metrics["Hours for 1,000,000,000,000 tokens on one replica"]
    assert 0 <= results.metrics["Replicas to finish in 10 hours"] - hours / 10 < 1
    assert "Resident after 40 documents, MB" in results.metrics
    assert results.machine["versions"]["onnxruntime"].startswith("1.")
    assert "% of roofline" in capsys.readouterr().out
    page = (tmp_path / "run.html").read_text()
    assert re.findall(r'(?:src|href)="(\w+):', page) == ["data"] * 3


def test_baseline_applies_contextual_head(models, tmp_path):
    arguments = ["--workloads", "64", "--peers", "transformers-fp32", "--concurrency"]
    latechunk_row, _ = run_bench(tmp_path, models.get_bundle("tiny", "float"), *arguments).rows
    assert latechunk_row.cosine >= 0.99999


def test_failed_baseline_sets_the_exit_status_and_keeps_its_log(models, tmp_path, capsys):
    interpreter = tmp_path / "python"
    interpreter.write_text("#!/bin/sh\necho the root cause >&2\nexit 3\n")
    interpreter.chmod(0o755)
    arguments = [
        str(models.get_bundle("tiny", "float", "cuda-w8a8")),
        "--devices=cpu",
        "--repeats=1",
    ]
    arguments += ["--peers", "optimum-fp32", f"--optimum-python={interpreter}", "--concurrency"]
    assert main(["bench", *arguments, "--workloads=16", f"--json={tmp_path}/run.json"]) == 1
    latechunk_row, baseline = BenchmarkResults.read(tmp_path / "run.json").rows
    assert (latechunk_row.failure_log, baseline.failure_log) == (None, "the root cause\n")
    stderr = capsys.readouterr().err
    assert "the root cause" in stderr
    assert "optimum-fp32 on 16 failed: worker exited with status 3" in stderr


def test_bench_measures_server_without_bundle(models, tmp_path):
    address, path = models.get_server("tiny", "int8").address, ROOT / "tests/texts/korean.txt"
    arguments = ["--text", path, "--workloads", "query", "--load-with", "files", "--rate", "20"]
    results = run_bench(tmp_path, "--server", address, *arguments, "--concurrency")
    [document] = models.get_embedder("tiny", "int8").embed_documents([TEXTS["korean"]])
    row = results.rows[-1]
    assert (row.workload, row.token_count, row.chunk_count) == (
        "files",
        document.tokens,
        len(document.spans),
    )
    assert row.roofline_seconds is None
    assert [(point.rate, point.request_count) for point in results.load_points] == [(20, 4)]


def test_server_memory_includes_the_engine_process(models):
    pids = find_server_pids(models.get_server("tiny", "int8").address)
    assert sum("engine" in psutil.Process(pid).cmdline() for pid in pids) == 1


def test_compare_fails_against_faster_run(models, tmp_path, capsys):
    arguments = [str(models.get_bundle("tiny", "int8")), "--workloads", "16", "--concurrency"]
    run_bench(tmp_path, *arguments)
    old = json.loads((tmp_path / "run.json").read_bytes())
    old["rows"][0]["seconds"] = [1e-9]
    (tmp_path / "old.json").write_text(json.dumps(old))
    assert main(["bench", *arguments, "--compare", str(tmp_path / "old.json")]) == 1
    assert "regression: latechunk on 16" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--workloads", "long"], "'long' is not query, short, mixed or a length"),
        (["--server-model", "a"], "--server-model needs --server"),
        (["--url-model", "a"], "need --url"),
        (["--json", "no/such/run.json"], "no/such/run.json"),
        (["--compare", "README.md"], "is not a result"),
    ],
)
def test_bench_rejects_invalid_options(models, capsys, arguments, message):
    assert main(["bench", str(models.get_bundle("tiny", "int8")), *arguments]) == 1
    assert message in capsys.readouterr().err


def test_bench_runs_serving_scenarios(models, tmp_path):
    address = models.get_server("modernbert-tiny", "int8").address
    arguments = ["--server", address, "--workloads", "3x40", "--concurrency", "--serving", "0.1"]
    results = run_bench(tmp_path, models.get_bundle("modernbert-tiny", "int8"), *arguments)
    assert [(row.document_count, row.token_count) for row in results.rows] == [(3, 120)]
    small, saturated, overload = results.load_points
    assert (small.client_count, small.error_count, overload.error_count) == (32, 0, 0)
    assert overload.rate == pytest.approx(10 * saturated.requests_per_second)
    assert results.metrics["Queries behind a backlog of them"] > 0
