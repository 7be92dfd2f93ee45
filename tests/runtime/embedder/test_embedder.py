import json
import shutil
from itertools import permutations

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from latechunk import Embedder, LatechunkError, Unavailable
from latechunk.bundle.loader import Bundle, compute_checksums
from latechunk.core.batch import TokenSequence, pack_sequences
from latechunk.core.requests import Section
from latechunk.engines import load_engines
from latechunk.engines.onnx_runtime import OnnxEngine
from support import TEXTS, assert_embeddings_equal, create_document


@pytest.fixture
def bundle(models, tmp_path):
    return shutil.copytree(models.get_bundle("tiny", "float"), tmp_path / "moved")


def rewrite_weights(bundle, name, transform):
    """Apply `transform` to the weight file `name`, and update its checksum in the manifest."""
    path = bundle / name
    path.write_bytes(transform(np.fromfile(path, np.float32)).tobytes())
    manifest = json.loads((bundle / "manifest.json").read_bytes())
    manifest["checksums"] |= compute_checksums(bundle, [name])
    (bundle / "manifest.json").write_text(json.dumps(manifest))


@pytest.mark.parametrize("precision", ["float", "int8"])
def test_engine_is_batch_invariant(models, shape, precision):
    [engine] = load_engines(Bundle(models.get_bundle(shape, precision)), None, None)

    @settings(max_examples=30)
    @given(
        st.lists(st.integers(1, 5) | st.integers(1, 400), min_size=2, max_size=5), st.integers(0)
    )
    def check_batch(lengths, seed):
        rng = np.random.default_rng(seed)
        sequences = [
            TokenSequence(rng.integers(0, 2000, n), np.array([[0, n], [n - 1, n]][: 1 + n % 2]))
            for n in lengths
        ]
        expected = [engine.run(pack_sequences([sequence])).pooled for sequence in sequences]
        np.testing.assert_array_equal(
            engine.run(pack_sequences(sequences)).pooled, np.concatenate(expected)
        )

    check_batch()


def test_vectors_do_not_depend_on_thread_count(models, shape):
    bundle = models.get_bundle(shape, "int8")
    single_threaded, multithreaded = (
        Embedder(bundle, threads=n).embed_documents([TEXTS["german"]], window=8192) for n in (1, 3)
    )
    assert_embeddings_equal(single_threaded, multithreaded)


def test_threads_follow_cgroup_quota_and_are_shared_among_engines(models, monkeypatch):
    def get_thread_counts(**kwargs):
        engines = Embedder(models.get_bundle("tiny", "float"), **kwargs).scheduler.engines
        return [engine._session.get_session_options().intra_op_num_threads for engine in engines]

    assert get_thread_counts(threads=6, device=["cpu", "cpu"]) == [3, 3]
    monkeypatch.setattr("joblib.externals.loky.backend.context._cpu_count_cgroup", lambda _: 1)
    assert get_thread_counts() == [1]


def test_loading_runs_only_canary(models, monkeypatch):
    tokens, compute = [], OnnxEngine.compute
    monkeypatch.setattr(
        OnnxEngine,
        "compute",
        lambda self, x: tokens.append(len(x["input_ids"])) or compute(self, x),
    )
    Embedder(models.get_bundle("tiny", "float"))
    assert tokens == [208]


def test_documents_near_token_budget_embed_in_any_order(models):
    model = Embedder(models.get_bundle("tiny", "int8"), token_budget=64)
    documents = [["a"], *(create_document(model, tokens) for tokens in (63, 64, 65))]
    expected = [model.embed_documents([document])[0] for document in documents]
    for order in permutations(range(4)):
        assert_embeddings_equal(
            model.embed_documents([documents[i] for i in order]), [expected[i] for i in order]
        )


def test_bundle_loads_after_move(models, bundle):
    assert not any(path.is_symlink() for path in bundle.rglob("*"))
    expected = models.get_embedder("tiny", "float").embed_documents(["Moved."])
    assert_embeddings_equal(Embedder(bundle).embed_documents(["Moved."]), expected)


@pytest.mark.parametrize("name", ["weights/layer-01.float.bin", "model.onnx", "tokenizer.json"])
def test_load_error_names_truncated_or_missing_file(bundle, name):
    (bundle / name).write_bytes((bundle / name).read_bytes()[:-1])
    with pytest.raises(LatechunkError, match=f"{name} is truncated or damaged"):
        Embedder(bundle)
    (bundle / name).unlink()
    with pytest.raises(LatechunkError, match=f"is missing the file {name}"):
        Embedder(bundle)


@pytest.mark.parametrize("factor", [1.05, np.nan])
def test_canary_rejects_engine_with_wrong_vectors(bundle, factor):
    rewrite_weights(
        bundle, "weights/layer-01.float.bin", lambda weights: weights * np.float32(factor)
    )
    with pytest.raises(LatechunkError, match=r"canary check failed.*min_cosine="):
        Embedder(bundle)


def test_nan_fails_only_its_document(models, bundle):
    token = Bundle(bundle).load_tokenizer().encode_query("\x07").ids[-1]

    def insert_nan(table):
        table.reshape(-1, 128)[token] = np.nan
        return table

    rewrite_weights(bundle, "weights/embedding.float.bin", insert_nan)
    stream = Embedder(bundle).stream(["Fine.", "A bell \x07."], dtype="int8")
    expected = models.get_embedder("tiny", "float").embed_documents(["Fine."], dtype="int8")
    assert_embeddings_equal([next(stream)], expected)
    with pytest.raises(LatechunkError, match="document 1: the model returned NaN or infinity"):
        next(stream)


@pytest.mark.parametrize(
    ("content", "message"),
    [("{", "not a valid manifest"), ('{"format_version": 99}', "format_version=99.*upgrade")],
)
def test_unreadable_manifest_is_rejected(bundle, content, message):
    (bundle / "manifest.json").write_text(content)
    with pytest.raises(LatechunkError, match=message):
        Embedder(bundle)


def test_keyboard_interrupt_aborts_pending_requests(bundle):
    with pytest.raises(KeyboardInterrupt), Embedder(bundle) as model:
        params = model.info.resolve_params("documents", None, None, None)
        future = model.submit([Section([TEXTS["english"]], is_raw_text=True)] * 50, params)
        raise KeyboardInterrupt
    with pytest.raises(Unavailable, match="the engine failed"):
        future.result()


def test_embedder_rejects_invalid_arguments_and_use_after_close(bundle, tmp_path):
    with pytest.raises(LatechunkError, match="is not a bundle"):
        Embedder(tmp_path)
    with pytest.raises(LatechunkError, match="device='cuda:0'"):
        Embedder(bundle, device="cuda:0")
    with Embedder(bundle) as model:
        pass
    with pytest.raises(LatechunkError, match="closed"):
        model.embed_queries(["late"])


def test_overlong_query_is_rejected_before_it_is_tokenized(models, monkeypatch):
    model = models.get_embedder("tiny", "float")
    monkeypatch.setattr(model._tokenizer, "encode_query", None)
    with pytest.raises(LatechunkError, match="query length 4,000,000 exceeds the limit of 262,144"):
        model.embed_queries(["word " * 800_000])
