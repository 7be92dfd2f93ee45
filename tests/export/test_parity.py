"""Float graphs against transformers, on stand-ins."""

import json

import numpy as np
import onnxruntime
import pytest

from latechunk.core.batch import TokenSequence, pack_sequences
from latechunk.core.vectors import compute_cosines
from latechunk_bench.reference.model import ReferenceModel
from latechunk_export import export, write_stand_in
from latechunk_export.checkpoint import Checkpoint
from support import create_random_sequence, run_graph


def assert_parity(bundle, reference_model, lengths):
    sequences = [create_random_sequence(length) for length in lengths]
    output = run_graph(bundle, sequences)
    expected = np.concatenate(reference_model.compute_pooled(sequences))
    assert compute_cosines(output.pooled, expected).min() >= 0.99999
    return output, expected


@pytest.mark.parametrize(
    "lengths",
    [[1], [2], [8192], [70, 70, 70], [1, 3, 31, 32, 33, 64, 65, 66, 129, 130, 1, 257, 600]],
    ids=str,
)
def test_float_graphs_match_transformers(models, shape, lengths):
    output, expected = assert_parity(
        models.get_bundle(shape, "float"), models.get_reference_model(shape), lengths
    )
    if shape == "tiny":
        expected_int8 = np.rint(127 * np.tanh(expected))
    else:
        expected_int8 = np.rint(127 * expected / np.abs(expected).max(axis=1, keepdims=True))
    assert output.vectors.dtype == np.int8
    assert np.abs(output.vectors - expected_int8).max() <= 1


@pytest.mark.parametrize(
    "options",
    [
        {"dtype": "bfloat16"},
        {"outliers": True},
        {"intermediate_size": 2112, "layers": 1},
        {
            "layer_types": ["full_attention", "linear_attention"],
            "layers": 2,
            "hidden_size": 96,
            "linear_num_key_heads": 4,
            "num_key_value_heads": 6,
            "embedding_dim": 1024,
        },
    ],
    ids=["bfloat16", "outliers", "tiled-mlp", "other-dimensions"],
)
def test_qwen3_5_variants_match_transformers(tmp_path, options):
    checkpoint = write_stand_in(tmp_path / "checkpoint", **options)
    export(checkpoint, tmp_path / "float", precision="float", progress=False)
    assert_parity(tmp_path / "float", ReferenceModel(Checkpoint(checkpoint)), [5, 1100])


def test_modernbert_config_with_rope_parameters_matches_transformers(tmp_path):
    checkpoint = write_stand_in(tmp_path / "checkpoint", "modernbert-tiny", local_attention=10)
    ReferenceModel(Checkpoint(checkpoint)).load_whole_model().config.save_pretrained(checkpoint)
    assert "rope_parameters" in json.loads((checkpoint / "config.json").read_bytes())
    export(checkpoint, tmp_path / "float", precision="float", progress=False)
    assert_parity(tmp_path / "float", ReferenceModel(Checkpoint(checkpoint)), [5, 100])


def pool_first_token_with_two_suffixes(bundle):
    ids, first_token_span = np.arange(100, 140), np.array([[0, 1]])
    return run_graph(
        bundle,
        [
            TokenSequence(ids, first_token_span),
            TokenSequence(np.append(ids[:-1], 7), first_token_span),
        ],
    ).pooled


def test_attention_is_bidirectional(models, shape):
    original, modified = pool_first_token_with_two_suffixes(models.get_bundle(shape, "float"))
    assert np.abs(original - modified).max() > 1e-3


def test_delta_net_layers_are_causal(tmp_path):
    checkpoint = write_stand_in(tmp_path / "checkpoint", layers=3)
    export(checkpoint, tmp_path / "float", precision="float", progress=False)
    np.testing.assert_array_equal(*pool_first_token_with_two_suffixes(tmp_path / "float"))


@pytest.mark.parametrize("precision", ["float", "int8"])
def test_graph_runs_in_plain_onnxruntime(models, shape, precision):
    bundle = models.get_bundle(shape, precision)
    canary = np.load(bundle / "canary.npz")
    session = onnxruntime.InferenceSession(bundle / "model.onnx")
    [pooled] = session.run(["pooled"], {i.name: canary[i.name] for i in session.get_inputs()})
    assert compute_cosines(pooled, canary["pooled"]).min() >= canary["min_cosine"]
    with pytest.raises(Exception, match="out of data bounds"):
        session.run(None, pack_sequences([TokenSequence(np.array([10**6]), np.array([[0, 1]]))]))
