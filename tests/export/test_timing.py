import numpy as np
import pytest

from latechunk import Embedder, LatechunkError
from latechunk.bundle.canary import check_canary
from latechunk.bundle.manifest import CANARY_FILE, GRAPH_FILE
from latechunk.core.batch import OUTPUT_NAMES, ModelOutput
from latechunk.core.vectors import compute_cosines
from latechunk.engines.onnx_runtime import create_cpu_session
from latechunk_export import export
from latechunk_export.calibration import layerwise_runner
from support import TEXTS

LAYER_REPEATS = 8


def export_timing_bundle(checkpoint, output_directory, **options):
    return export(
        checkpoint, output_directory, layer_repeats=LAYER_REPEATS, progress=False, **options
    )


@pytest.mark.parametrize("shape", ["tiny", "outliers", "modernbert-tiny"])
def test_timing_bundle_matches_float_at_full_depth(models, tmp_path, shape):
    vectors, fingerprints = [], set()
    for precision in ("float", "int8"):
        bundle = tmp_path / precision
        manifest = export_timing_bundle(models.get_checkpoint(shape), bundle, precision=precision)
        fingerprints.add(manifest.fingerprint)
        with Embedder(bundle) as model:
            vectors.append(model.embed_documents([[TEXTS["german"]]])[0].vectors)
    assert len(fingerprints) == 1
    assert compute_cosines(*vectors).min() > 0.99


def test_timing_export_loads_each_stage_once_per_precision(models, tmp_path, monkeypatch):
    loaded_graphs = []

    def record_session(path):
        loaded_graphs.append(path.name)
        return create_cpu_session(path)

    monkeypatch.setattr(layerwise_runner, "create_cpu_session", record_session)
    export_timing_bundle(models.get_checkpoint("tiny"), tmp_path, target="cuda-w8a8")
    assert len(loaded_graphs) == 2 * len(set(loaded_graphs)) == 12


def test_timing_canary_detects_merged_sequences_and_corrupt_weights(models, tmp_path):
    export_timing_bundle(models.get_checkpoint("tiny"), tmp_path)

    def check_graph(**replaced_inputs):
        session = create_cpu_session(tmp_path / GRAPH_FILE)
        check_canary(
            tmp_path / CANARY_FILE,
            lambda inputs: ModelOutput(*session.run(OUTPUT_NAMES, inputs | replaced_inputs)),
        )

    check_graph()
    with np.load(tmp_path / CANARY_FILE) as canary, pytest.raises(LatechunkError, match="cosine"):
        check_graph(sequence_offsets=canary["sequence_offsets"][[0, -1]])
    with (tmp_path / "weights/layer-01.int8.bin").open("r+b") as file:
        file.write(bytes(4096))
    with pytest.raises(LatechunkError, match="cosine"):
        check_graph()


def test_timing_bundle_passes_canary_on_pytorch_engine(models, tmp_path):
    export_timing_bundle(models.get_checkpoint("tiny"), tmp_path, target="cuda-w8a8")
    with Embedder(tmp_path, device="cpu") as model:
        assert model.embed_queries(["a query"]).any()
