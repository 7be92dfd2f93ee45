"""The vLLM baselines in an environment with numpy and a fake `vllm`, and without latechunk."""

import json
import os
import sysconfig
import venv
from pathlib import Path

import numpy as np
import pytest

from latechunk_bench.performance import roofline
from latechunk_bench.performance.baselines.vllm_baseline import _configure_environment
from latechunk_bench.performance.results import BenchmarkResults
from latechunk_cli import main
from latechunk_export import export

FAKE_VLLM = """
import json, os, sys
from importlib.util import find_spec
from pathlib import Path
from unittest.mock import Mock

import numpy as np


class LLM:
    def __init__(self, model, **arguments):
        if message := os.environ.get("FAKE_VLLM_FAILURE"):
            print(message, file=sys.stderr)
            raise RuntimeError("Engine core initialization failed")
        arguments["config"] = json.loads(Path(model, "config.json").read_text())
        arguments["has_latechunk"] = find_spec("latechunk") is not None
        self.record, self.path = arguments, Path(sys.prefix, f"{arguments['quantization']}.json")

    def encode(self, prompts, *, pooling_task, use_tqdm):
        lengths = [len(prompt["prompt_token_ids"]) for prompt in prompts]
        self.path.write_text(json.dumps(self.record | {"lengths": lengths}))
        result = Mock()
        result.outputs.data.float().cpu().numpy.return_value = np.ones(8, np.float32)
        return [result] * len(prompts)
"""


@pytest.fixture
def vllm_environment(tmp_path, monkeypatch):
    directory = tmp_path / "environment"
    venv.create(directory, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(directory)}))
    for path in Path(np.__file__).parents[1].glob("numpy*"):
        (packages / path.name).symlink_to(path)
    (packages / "vllm").mkdir()
    (packages / "vllm/__init__.py").write_text(FAKE_VLLM)
    (packages / "vllm/config.py").write_text("PoolerConfig = dict\n")
    monkeypatch.setattr(roofline, "measure_cpu_rates", lambda _: {})
    return directory


def run_bench(bundle, vllm_environment, *baseline_names, expected_status=0):
    output = vllm_environment / "results.json"
    options = ["--workloads", "3x40", "--repeats=1", "--concurrency", "--devices=cpu"]
    options += [
        "--peers",
        *baseline_names,
        f"--vllm-python={vllm_environment}/bin/python",
        f"--json={output}",
    ]
    assert main(["bench", str(bundle), *options]) == expected_status
    return BenchmarkResults.read(output).rows[1:]


@pytest.mark.parametrize(
    ("shape", "layer_repeats", "architecture", "load_format"),
    [
        ("tiny", 2, "Qwen3_5ForCausalLM", "dummy"),
        ("bert-tiny", 2, "BertModel", "dummy"),
        ("bert-tiny", 1, "BertModel", "auto"),
    ],
)
def test_vllm_runs_bundle_architecture_in_separate_environment(
    models, vllm_environment, tmp_path, shape, layer_repeats, architecture, load_format
):
    options = {"target": "cuda-w8a8", "precision": "float", "layer_repeats": layer_repeats}
    export(models.get_checkpoint(shape), tmp_path / "bundle", progress=False, **options)
    rows = run_bench(tmp_path / "bundle", vllm_environment, "vllm-bf16", "vllm-fp8")
    assert [(row.implementation, len(row.seconds)) for row in rows] == [
        ("vllm-bf16", 1),
        ("vllm-fp8", 1),
    ], [row.note for row in rows]
    for quantization in (None, "fp8_per_tensor"):
        record = json.loads((vllm_environment / f"{quantization}.json").read_text())
        config = record["config"]
        assert not record["has_latechunk"]
        assert (record["lengths"], record["load_format"]) == ([40] * 3, load_format)
        assert record["max_num_batched_tokens"] == 16_384
        assert config["architectures"] == [architecture]
        assert config["num_hidden_layers"] == 4 * layer_repeats
        if shape == "tiny":
            assert (len(config["layer_types"]), config["is_causal"]) == (8, False)


def test_vllm_failure_sets_note_and_prints_log(models, vllm_environment, monkeypatch, capfd):
    monkeypatch.setenv("FAKE_VLLM_FAILURE", "the root cause")
    bundle = models.get_bundle("tiny", "float", "cuda-w8a8")
    [row] = run_bench(bundle, vllm_environment, "vllm", expected_status=1)
    assert row.note == "failed: RuntimeError: Engine core initialization failed"
    assert "the root cause" in capfd.readouterr().err


def test_missing_interpreter_is_rejected(tmp_path, capsys):
    assert main(["bench", str(tmp_path), f"--vllm-python={tmp_path}/python"]) == 1
    assert f"there is no Python at {tmp_path}/python" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("visible", "expected"), [({}, "1"), ({"CUDA_VISIBLE_DEVICES": "4,6"}, "6")]
)
def test_configure_environment_exposes_only_selected_gpu(monkeypatch, visible, expected):
    monkeypatch.setattr(os, "environ", dict(visible))
    _configure_environment(["cuda:1"])
    assert os.environ["CUDA_VISIBLE_DEVICES"] == expected
