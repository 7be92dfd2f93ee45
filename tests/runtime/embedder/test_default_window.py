"""A small default window limits a chunk's context, and nothing else."""

import shutil

import numpy as np
import openai
import pytest

from latechunk import Embedder, LatechunkError
from latechunk.bundle.manifest import Manifest
from latechunk.core.vectors import compute_cosines
from latechunk_cli import main
from latechunk_cli.models import resolve_bundle
from latechunk_export import export
from support import TEXTS, assert_embeddings_equal

LONG_TEXT = TEXTS["english"][:2000]


@pytest.fixture
def shape():
    return "modernbert-tiny"


@pytest.mark.parametrize(
    ("shape", "windows"),
    [("modernbert-tiny", (128, 8192)), ("bert-tiny", (64, 512)), ("tiny", (8192, 8192))],
)
def test_default_window_depends_on_architecture(models, shape, windows):
    info = models.get_embedder(shape, "float").info
    assert (info.window, info.long_window) == windows


def test_documents_use_default_window(model):
    [document] = model.embed_documents([LONG_TEXT])
    assert document.windows > 1
    assert_embeddings_equal([document], model.embed_documents([LONG_TEXT], window=128))


def test_query_longer_than_default_window_takes_one_pass(model, models, shape):
    reference_model = models.get_reference_model(shape)
    query = reference_model.encode_query(LONG_TEXT)
    assert len(query.ids) > model.info.window
    assert (
        compute_cosines(
            model.embed_queries([LONG_TEXT]), reference_model.compute_vectors([query])[0]
        )
        >= 0.99999
    )


def test_http_input_longer_than_default_window_takes_one_pass(models, shape):
    url = f"http://127.0.0.1:{models.get_server(shape, 'float').ports['api']}/v1"
    response = openai.OpenAI(base_url=url, api_key="none").embeddings.create(
        model=shape, input=LONG_TEXT
    )
    [expected] = models.get_embedder(shape, "float").embed_documents([[LONG_TEXT]], window=8192)
    np.testing.assert_array_equal(np.float32([response.data[0].embedding]), expected.vectors)


@pytest.mark.parametrize("size", ["sentence", "paragraph", 500])
def test_window_does_not_change_chunk_boundaries(models, shape, size):
    model, text = models.get_embedder(shape, "float"), TEXTS["english"].replace("\n\n", " ", 12)
    [small], [large] = (
        model.embed_documents([text], chunk_size=size, window=window) for window in (None, 1024)
    )
    assert len(text) > 32 * model.info.window
    assert small.spans == large.spans


def test_default_bundle_cached_by_earlier_release_is_reexported(
    models, shape, tmp_path, monkeypatch
):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    stale_bundle = tmp_path / "latechunk/bundles/nomic-ai--modernbert-embed-base"
    shutil.copytree(models.get_bundle("tiny", "float"), stale_bundle)
    current_bundle = models.get_bundle(shape, "float")
    monkeypatch.setattr(
        "latechunk_export.export", lambda _, output: shutil.copytree(current_bundle, output)
    )
    assert Manifest.read(resolve_bundle(None)).window == 128
    assert Manifest.read(resolve_bundle(None)).window == 128  # a second export would fail to copy


def test_export_window_override_keeps_fingerprint(models, shape, tmp_path):
    arguments = [str(models.get_checkpoint(shape)), "-o", str(tmp_path), "--precision", "float"]
    assert main(["export", *arguments, "--window", "1024"]) == 0
    with Embedder(tmp_path) as model:
        assert model.embed_documents([LONG_TEXT])[0].windows == 1
        assert (
            model.info.fingerprint == Manifest.read(models.get_bundle(shape, "float")).fingerprint
        )
    with pytest.raises(LatechunkError, match=r"window=8193 must be .* to 8,192"):
        export(models.get_checkpoint(shape), tmp_path, window=8193)
