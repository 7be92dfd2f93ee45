"""The `cuda` graph without a GPU: numerics on the CPU, kernel dispatch on the real provider."""

import re
import shutil
import subprocess

import numpy as np
import onnx_ir as ir
import pytest

from cuda_reference import run_cuda_graph
from latechunk.core.batch import add_token_offsets, pack_sequences
from latechunk.core.vectors import compute_cosines
from latechunk.engines.onnx_runtime import CUDA_OPTIONS
from latechunk_export import export, write_stand_in
from latechunk_export.targets import base
from support import ROOT, create_random_sequence, run_graph

SEQUENCES = [create_random_sequence(length) for length in (1, 3, 127, 128, 1, 129, 600, 135)]
DRY_RUN = ROOT.parent / "shared/tools/cuda-dry-run/cuda-dry-run"


def compute_cosine_distances(pooled, models, shape):
    return 1 - compute_cosines(
        pooled, np.concatenate(models.get_reference_model(shape).compute_pooled(SEQUENCES))
    )


def test_float_graph_matches_transformers(models, shape):
    output = run_cuda_graph(models.get_bundle(shape, "float", "cuda"), SEQUENCES)
    assert compute_cosine_distances(output.pooled, models, shape).max() <= 1e-5
    cpu_output = run_graph(models.get_bundle(shape, "float"), SEQUENCES)
    assert np.abs(output.vectors.astype(int) - cpu_output.vectors).max() <= 1


@pytest.mark.parametrize("shape", ["tiny", "modernbert-tiny", "outliers"])
def test_int8_error_does_not_exceed_cpu_target(models, shape):
    cuda_output = run_cuda_graph(models.get_bundle(shape, "int8", "cuda"), SEQUENCES)
    cpu_output = run_graph(models.get_bundle(shape, "int8"), SEQUENCES)
    assert (
        compute_cosine_distances(cuda_output.pooled, models, shape).mean()
        <= compute_cosine_distances(cpu_output.pooled, models, shape).mean()
    )


@pytest.mark.filterwarnings("ignore:.*encountered in cast")
def test_outliers_overflow_float16_graph(models, tmp_path, monkeypatch):
    monkeypatch.setattr(base, "GPU_DTYPE", ir.DataType.FLOAT16)
    export(models.get_checkpoint("outliers"), tmp_path, target="cuda", min_cosine=0, progress=False)
    assert not np.isfinite(run_cuda_graph(tmp_path, SEQUENCES[:2]).pooled).all()


def test_unquantized_layers_use_bfloat16_within_canary_tolerance(models, tmp_path):
    checkpoint = models.get_checkpoint("modernbert-tiny")
    manifest = export(checkpoint, tmp_path, target="cuda", min_cosine=1 - 1e-9, progress=False)
    assert len(manifest.accuracy.float_layers) == 5
    assert all(".cuda." in name for name in manifest.checksums if "/layer-" in name)
    pooled = run_cuda_graph(tmp_path, SEQUENCES).pooled
    max_distance = compute_cosine_distances(pooled, models, "modernbert-tiny").max()
    assert 1e-7 < max_distance <= 1 - np.load(tmp_path / "canary.npz")["min_cosine"]


def test_max_window_fits_kernel_grid_limit(tmp_path):
    checkpoint = write_stand_in(tmp_path / "long", layers=1, max_position_embeddings=100_000)
    manifest = export(checkpoint, tmp_path / "bundle", target="cuda", precision="float")
    assert (manifest.window, manifest.max_window) == (32_768, 65_535)


@pytest.mark.skipif(not (DRY_RUN.exists() and shutil.which("nvcc")), reason="needs cuda-dry-run")
def test_cuda_provider_runs_all_nodes_in_linear_memory(models, shape, tmp_path):
    def measure_peak_bytes(lengths, sm):
        np.savez(
            tmp_path / "feeds.npz",
            **add_token_offsets(pack_sequences([*map(create_random_sequence, lengths)])),
        )
        options = [f"--provider-option={name}={value}" for name, value in CUDA_OPTIONS.items()]
        graph = models.get_bundle(shape, "int8", "cuda") / "model.onnx"
        command = [DRY_RUN, graph, tmp_path / "feeds.npz", f"--sm={sm}", *options]
        process = subprocess.run(command, capture_output=True, text=True)
        assert process.returncode == 0, process.stdout + process.stderr
        copies = re.findall(r"copy (host to device|device to host), ([\d,]+) bytes", process.stdout)
        assert all(
            direction == "host to device" and int(size.replace(",", "")) < 1024
            for direction, size in copies
        )
        return int(re.search(r"Peak device memory: ([\d,]+)", process.stdout)[1].replace(",", ""))

    assert measure_peak_bytes([8192], 90) <= 4.2 * measure_peak_bytes([2048], 80)
    measure_peak_bytes([16] * 512, 89)
