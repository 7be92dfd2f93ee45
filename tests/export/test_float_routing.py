"""The cpu target's float path for windows with a short chunk, and export's decision to add it."""

from types import SimpleNamespace

import numpy as np
import onnxruntime
import pytest

from latechunk.bundle.manifest import GRAPH_FILE, Manifest
from latechunk.core.batch import TokenSequence, pack_sequences
from latechunk.core.vectors import compute_cosines
from latechunk_export import export
from latechunk_export.calibration.attention_sinks import SinkDetector
from latechunk_export.targets.cpu.routing import FloatRouting
from support import create_random_sequence, run_graph


def create_sequence(length, *spans):
    return TokenSequence(create_random_sequence(length).ids, np.array(spans))


ROUTED_SEQUENCES = [
    create_sequence(40, (1, 5), (5, 40)),
    create_sequence(64, (0, 63), (63, 64)),
    create_sequence(2, (0, 1)),
]
INT8_SEQUENCES = [
    create_sequence(41, (1, 6), (6, 41)),  # the shortest chunk exceeds max_chunk_tokens=4
    create_sequence(65, (0, 64), (64, 65)),  # the sequence exceeds max_sequence_tokens=64
    create_sequence(3, (0, 3)),  # a query
    create_sequence(30, (0, 30), (30, 30)),  # an empty chunk
]


@pytest.fixture(scope="module", params=["modernbert-tiny", "outliers"])
def bundles(request, models, tmp_path_factory):
    """A stand-in's bundles. `routed` routes all stages before pooling."""
    int8_directory = models.get_bundle(request.param, "int8")
    routed_directory = tmp_path_factory.mktemp("routed")
    stage_count = len(list(int8_directory.glob("weights/*.int8.bin")))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(SinkDetector, "create_routing", lambda *_: FloatRouting(stage_count, 4, 64))
        export(models.get_checkpoint(request.param), routed_directory, min_cosine=0, progress=False)
    float_directory = models.get_bundle(request.param, "float")
    return SimpleNamespace(routed=routed_directory, int8=int8_directory, float=float_directory)


def test_routed_sequences_match_float(bundles):
    expected, routed, int8 = (
        run_graph(directory, ROUTED_SEQUENCES).pooled
        for directory in (bundles.float, bundles.routed, bundles.int8)
    )
    assert compute_cosines(routed, expected).min() >= 0.99999
    assert compute_cosines(int8, expected).min() < 0.99999


def test_other_sequences_keep_their_int8_bits(bundles):
    np.testing.assert_array_equal(
        run_graph(bundles.routed, INT8_SEQUENCES).pooled,
        run_graph(bundles.int8, INT8_SEQUENCES).pooled,
    )


def test_routing_is_batch_invariant(bundles):
    sequences = ROUTED_SEQUENCES + INT8_SEQUENCES
    sequences = [sequences[index] for index in (0, 3, 4, 1, 2, 5, 0, 6)]
    expected = np.concatenate([run_graph(bundles.routed, [each]).pooled for each in sequences])
    np.testing.assert_array_equal(run_graph(bundles.routed, sequences).pooled, expected)


def test_routed_graph_runs_with_default_session_options(bundles):
    sequences = INT8_SEQUENCES[:1] + ROUTED_SEQUENCES
    session = onnxruntime.InferenceSession(bundles.routed / GRAPH_FILE)
    [actual] = session.run(["pooled"], pack_sequences(sequences))
    assert compute_cosines(actual, run_graph(bundles.routed, sequences).pooled).min() >= 0.999


def test_routing_keeps_fingerprint_and_cost_model(bundles):
    routed, int8 = Manifest.read(bundles.routed), Manifest.read(bundles.int8)
    assert (routed.fingerprint, routed.cost_model) == (int8.fingerprint, int8.cost_model)


def test_export_adds_no_float_weights_without_sinks(models, tmp_path):
    checkpoint = models.get_checkpoint("modernbert-tiny")
    manifest = export(checkpoint, tmp_path, window=128, min_cosine=0.99, progress=False)
    assert not [name for name in manifest.checksums if ".routed." in name]


def detect_routing(sink_position, span=(0, 48), window=128, min_chunk_cosine=0.98):
    """Run the detector on four stages, of which the third makes a sink orthogonal to the rest."""
    ordinary_states = np.tile(np.float32([1, 0]), (50, 1))
    sink_states = ordinary_states.copy()
    sink_states[sink_position] = 0, 100
    detector = SinkDetector([create_sequence(50, span)])
    for states in (ordinary_states, ordinary_states, sink_states, sink_states):
        detector.observe_stage([states])

    def normalize_tokens(samples, hidden_states, observer):
        return [x / np.linalg.norm(x, axis=1, keepdims=True) for x in hidden_states]

    runner = SimpleNamespace(stages=["pooling"], load_stage=lambda stage: normalize_tokens)
    return detector.create_routing(runner, window, min_chunk_cosine)


@pytest.mark.parametrize(("min_chunk_cosine", "max_chunk_tokens"), [(0.98, 5), (0.9, 3)])
def test_detector_derives_routing_from_sinks(min_chunk_cosine, max_chunk_tokens):
    # A chunk of n tokens has the cosine (n - 1) / hypot(n - 1, 1): 0.894 at 3, and 0.970 at 5.
    routing = detect_routing(20, min_chunk_cosine=min_chunk_cosine)
    assert routing == FloatRouting(3, max_chunk_tokens, 128)


@pytest.mark.parametrize(
    "arguments",
    [
        {"sink_position": 0},
        {"sink_position": 49},
        {"sink_position": 20, "span": (0, 50)},
        {"sink_position": 20, "window": 512},
        {"sink_position": 20, "min_chunk_cosine": -19},
    ],
    ids=["first token", "outside chunks", "query", "long window", "min_cosine=0"],
)
def test_detector_returns_no_routing(arguments):
    assert detect_routing(**arguments) is None
