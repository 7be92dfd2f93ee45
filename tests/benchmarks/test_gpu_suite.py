"""The one command for a GPU machine, rehearsed on the CPU."""

import json
from dataclasses import replace

import numpy as np
import pytest

from latechunk.bundle.loader import Bundle
from latechunk.bundle.manifest import Manifest
from latechunk.core.batch import pack_sequences
from latechunk.core.vectors import compute_cosines
from latechunk.engines import load_engines
from latechunk.server.launcher.private_triton import ensure_private_triton
from latechunk_bench.gpu_suite.baselines import create_baseline
from latechunk_bench.gpu_suite.suite import REHEARSAL, Suite
from latechunk_bench.performance.results import BenchmarkResults
from latechunk_cli import main
from latechunk_export import export
from support import ROOT, create_random_sequence


def read_outcomes(directory):
    stages = json.loads((directory / "stages.json").read_bytes())
    return {name: stage["outcome"] for name, stage in stages.items()}


def test_rehearsal_runs_every_stage_and_gives_the_canary_and_workloads_first(tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    ensure_private_triton()
    status = main(["gpu-suite", "--rehearse", "-o", str(tmp_path)])
    stages = "export-tiny-cuda-w8a8 speed-tiny start-tiny tests bench-triton bench-transformers"
    expected = dict.fromkeys(stages.split(), "passed") | {"bench-vllm": "not installed"}
    logs = [path.read_text() for path in tmp_path.glob("*.log")]
    assert (status, read_outcomes(tmp_path)) == (0, expected), logs
    figures = json.loads((tmp_path / "speed-tiny.json").read_bytes())
    implementations = "latechunk", "bf16 baseline", "fp8 baseline"
    timed = [f"{name} {workload}" for name in implementations for workload in ("2x64", "1x16")]
    assert list(figures)[2:9] == ["canary", *timed]
    assert "aten::mm" in figures["profile 2x64, ms"]
    for name, peer in {"transformers": "transformers-bf16", "triton": "latechunk-grpc"}.items():
        results = BenchmarkResults.read(tmp_path / f"bench-{name}.json")
        assert [row.implementation for row in results.get_timed_rows()] == ["latechunk", peer]


def test_stage_that_fails_or_times_out_is_recorded(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert not Suite(tmp_path, replace(REHEARSAL, models=("none",))).run()
    assert read_outcomes(tmp_path) == {"export-none-cuda-w8a8": "failed", "tests": "not installed"}
    assert "KeyError: 'none'" in (tmp_path / "export-none-cuda-w8a8.log").read_text()
    assert not Suite(tmp_path, REHEARSAL, timeout=0.01).run()
    assert read_outcomes(tmp_path)["export-tiny-cuda-w8a8"] == "out of time"


@pytest.mark.parametrize("shape", ["tiny", "modernbert-tiny", "bert-tiny"])
@pytest.mark.parametrize(("precision", "min_cosine"), [("bf16", 0.999), ("fp8", 0.98)])
def test_baselines_compute_the_model(models, shape, precision, min_cosine):
    [engine] = load_engines(Bundle(models.get_bundle(shape, "int8", "cuda-w8a8")), "cpu", 2)
    sequences = [create_random_sequence(length) for length in (70, 33)]
    actual = create_baseline(engine, precision).run(pack_sequences(sequences)).pooled
    expected = np.concatenate(models.get_reference_model(shape).compute_pooled(sequences))
    assert compute_cosines(actual, expected).mean() >= min_cosine


def test_repeated_layers_are_a_deeper_model_for_latechunk_and_baselines(models, tmp_path):
    bundle, checkpoint = tmp_path / "deep", models.get_checkpoint("tiny")
    deep = export(checkpoint, bundle, precision="float", layer_repeats=3, progress=False)
    shallow = Manifest.read(models.get_bundle("tiny", "float"))
    assert deep.cost_model.linear_weight_count == 3 * shallow.cost_model.linear_weight_count
    assert deep.fingerprint != shallow.fingerprint
    quick = [
        "--workloads",
        "32x16",
        "--repeats=1",
        "--concurrency",
        f"--json={tmp_path / 'run.json'}",
    ]
    assert main(["bench", str(bundle), "--peers", "transformers-fp32", *quick]) == 0
    assert BenchmarkResults.read(tmp_path / "run.json").rows[0].cosine >= 0.99999
    (tmp_path / "short.txt").write_text("One sentence. And another.")
    assert main(["verify", str(bundle), "--text", str(tmp_path / "short.txt")]) == 0
