import math
from pathlib import Path

import numpy as np
import onnx_ir as ir
import pytest
from safetensors.numpy import load_file, save_file

from cuda_reference import run_cuda_graph
from latechunk import Embedder, LatechunkError
from latechunk.bundle.loader import Bundle
from latechunk.bundle.manifest import GRAPH_FILE, Manifest
from latechunk.core.vectors import compute_cosines
from latechunk.text.chunking import split_sentences
from latechunk.text.tokenizer import Tokenizer
from latechunk_bench.reference.model import ReferenceModel
from latechunk_export import export, write_stand_in
from latechunk_export.calibration import calibrator
from latechunk_export.calibration.datasets import create_check_samples
from latechunk_export.calibration.mixed_precision import FloatSelector
from latechunk_export.checkpoint import Checkpoint, Weight
from latechunk_export.models.registry import detect_architecture
from support import TEXTS

TARGETS = ["cpu", "cuda", "cuda-w8a8"]
OUT_PROJECTIONS = [f"layer-{index:02}/linear_attn.out_proj" for index in range(3)]
CHUNKS = list(split_sentences(TEXTS["english"])[:20])


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return write_stand_in(tmp_path_factory.mktemp("deltanet"), deltanet_outliers=True)


def compute_mean_cosine(bundle_directory, reference_model):
    """Return the mean chunk cosine between the target's graph and `reference_model`."""
    bundle = Bundle(bundle_directory)
    [expected] = reference_model.compute_pooled([reference_model.encode_document(CHUNKS)])
    if bundle.manifest.target == "cuda":
        vectors = run_cuda_graph(
            bundle_directory, [bundle.load_tokenizer().encode_document(CHUNKS)]
        ).vectors
    else:
        with Embedder(bundle_directory, device="cpu") as model:
            vectors = model.embed_documents([CHUNKS])[0].vectors
    return compute_cosines(vectors, np.tanh(expected)).mean()


def test_deltanet_outliers_degrade_fully_int8_bundle(checkpoint, tmp_path):
    manifest = export(checkpoint, tmp_path, min_cosine=0, progress=False)
    assert manifest.accuracy.float_layers == []
    assert compute_mean_cosine(tmp_path, ReferenceModel(Checkpoint(checkpoint))) < 0.995


@pytest.mark.parametrize("target", TARGETS)
def test_export_keeps_only_outlier_projections_in_float(checkpoint, tmp_path, target):
    manifest = export(checkpoint, tmp_path, target=target, progress=False)
    assert manifest.accuracy.float_layers == OUT_PROJECTIONS
    assert manifest.accuracy.mean_cosine >= 0.999
    assert Manifest.read(tmp_path) == manifest
    assert compute_mean_cosine(tmp_path, ReferenceModel(Checkpoint(checkpoint))) >= 0.999

    initializers = ir.load(tmp_path / GRAPH_FILE).graph.initializers
    tensors = {name: value.const_value for name, value in initializers.items()}
    dtypes = [tensor.dtype for name, tensor in tensors.items() if "out_proj" in name]
    assert dtypes == [ir.DataType.FLOAT if target == "cpu" else ir.DataType.BFLOAT16] * 3
    external = [tensor for tensor in tensors.values() if isinstance(tensor, ir.ExternalTensor)]
    weight_files = {str(tensor.location) for tensor in external}
    assert set(manifest.checksums) - weight_files == {"canary.npz", GRAPH_FILE, "tokenizer.json"}
    # No int8 copy of a float projection is left behind.
    file_pages = sum(math.ceil((tmp_path / name).stat().st_size / 4096) for name in weight_files)
    assert file_pages == sum(math.ceil(tensor.nbytes / 4096) for tensor in external)


@pytest.mark.parametrize("target", TARGETS)
def test_mlp_supports_mixed_precision_projections(models, tmp_path, monkeypatch, target):
    """An all-int8 MLP folds the smoothing of down_proj into up_proj, and a mixed one must not."""

    def measure_projections(self, probe_directory, stage_name):
        worst_index = 2 + int(stage_name[-1]) % 2
        return [float(index == worst_index) for index in range(4)]

    monkeypatch.setattr(calibrator.Calibrator, "_measure_projections", measure_projections)
    int8_manifest = Manifest.read(models.get_bundle("tiny", "int8"))
    min_cosine = 1 - 0.8 * (1 - int8_manifest.accuracy.mean_cosine)
    manifest = export(
        models.get_checkpoint("tiny"),
        tmp_path,
        target=target,
        min_cosine=min_cosine,
        progress=False,
    )
    expected = {"layer-00/mlp.gate_proj+up_proj", "layer-01/mlp.down_proj"}
    assert expected <= set(manifest.accuracy.float_layers)
    assert (manifest.fingerprint, manifest.cost_model) == (
        int8_manifest.fingerprint,
        int8_manifest.cost_model,
    )
    assert compute_mean_cosine(tmp_path, models.get_reference_model("tiny")) >= 0.999


def write_checkpoint_with_damaged_chunk(directory):
    """Write a stand-in whose int8 embedding table loses the tokens of one check chunk.

    Every row has outliers in channels that the norm then drops. They share a quantization block
    with live channels only in the rows of tokens that are unique to that chunk.
    """
    checkpoint = Checkpoint(write_stand_in(directory, "modernbert-tiny"))
    architecture = detect_architecture(checkpoint)
    tokenizer = Tokenizer(architecture.build_tokenizer_json(checkpoint), architecture.text_format)
    windows = create_check_samples(tokenizer, architecture.default_window)
    chunks = [window.ids[start:end] for window in windows for start, end in window.spans]
    chunk_counts = np.bincount(np.concatenate([np.unique(ids) for ids in chunks]))
    damaged_ids = max(chunks, key=lambda ids: np.mean(chunk_counts[ids] == 1))
    damaged_ids = damaged_ids[chunk_counts[damaged_ids] == 1]

    [path] = directory.glob("*.safetensors")
    tensors = load_file(path)
    table, norm = (tensors[f"embeddings.{name}.weight"] for name in ("tok_embeddings", "norm"))
    outliers = 8000 * table.std() * np.array([1, -1])
    table[:, :2] = outliers
    table[damaged_ids, :2], table[damaged_ids, 64:66] = 0, outliers
    norm[:66], norm[66:] = 0, 1000 * norm[66:]
    save_file(tensors, path)
    return directory


def test_export_bounds_min_cosine_when_mean_passes(tmp_path):
    checkpoint = write_checkpoint_with_damaged_chunk(tmp_path / "checkpoint")
    unchecked = export(checkpoint, tmp_path / "unchecked", min_cosine=0, progress=False).accuracy
    allowed_error = 1.01 * (1 - unchecked.mean_cosine)
    assert unchecked.float_layers == []
    assert 1 - unchecked.min_cosine > 20 * allowed_error

    checked = export(checkpoint, tmp_path / "checked", min_cosine=1 - allowed_error, progress=False)
    assert checked.accuracy.float_layers == ["embedding"]
    assert 1 - checked.accuracy.min_cosine <= 20 * allowed_error


def test_selector_measures_projections_lazily():
    def create_projection(name):
        key = f"layers.0.{name}.weight"
        return [Weight(key, (1, 1), Path(), key)]

    measured_stages = []

    def measure_projections(stage_name):
        measured_stages.append(stage_name)
        return [1, 9]

    layer = [create_projection("attn.Wo"), create_projection("mlp.Wo")]
    selector = FloatSelector(
        {"embedding": 5, "layer-00": 2, "layer-01": 10},
        {"embedding": [], "layer-00": layer, "layer-01": layer},
        measure_projections,
    )
    assert selector.select_worst(0.6) == {"embedding", "layer-01"}
    assert selector.list_names() == ["embedding", "layer-01/mlp.Wo"]
    assert measured_stages == ["layer-01"]
    selector.select_worst(0.9)
    assert selector.list_names() == ["embedding", "layer-00/mlp.Wo", "layer-01"]


def test_deltanet_outliers_require_deltanet_layers(tmp_path):
    with pytest.raises(LatechunkError, match="shape='bert-tiny' has none"):
        write_stand_in(tmp_path, "bert-tiny", deltanet_outliers=True)
