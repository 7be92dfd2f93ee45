"""A `cpu` bundle, a `cuda-w8a8` bundle and a format 2 index, all written by commit 94bc2a1.

The model is a four-layer Qwen3.5 hybrid stand-in with hidden_size=64, in int8. Only the source
paths were changed: `source` in the manifests and `origin` in the index. Never regenerate them.
"""

import json
import tarfile
from pathlib import Path

import numpy as np
import pytest

from latechunk import Embedder
from latechunk.bundle.manifest import CANARY_FILE
from latechunk.core.requests import CHUNKING_VERSION, POOLING_VERSION
from latechunk.core.vectors import compute_cosines
from latechunk_cli import main
from support import read_index_rows

FINGERPRINT = "5d200def7e2b276d6d0a5cf377eda34843ef1964521df8b178526dd6a1c30438"


@pytest.fixture(autouse=True)
def released_directory(tmp_path, monkeypatch):
    with tarfile.open(Path(__file__).with_name("format-2.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.mark.parametrize("target", ["cpu", "cuda-w8a8"])
def test_released_bundle_reproduces_indexed_vectors(target):
    texts = [path.read_text("utf-8") for path in sorted(Path("docs").iterdir())]
    with Embedder(target, device="cpu") as model:
        assert model.info.fingerprint == FINGERPRINT
        actual = np.concatenate([document.vectors for document in model.embed_documents(texts)])
    expected = np.array(read_index_rows()["vector"].to_pylist(), np.float32)
    with np.load(Path(target, CANARY_FILE)) as canary:
        assert compute_cosines(actual, expected).min() >= canary["min_cosine"]


def test_released_index_is_searchable(capsys):
    assert main(["search", "index", "kiln", "--json"]) == 0
    hits = json.loads(capsys.readouterr().out)
    assert {hit["document"] for hit in hits} == {str(path) for path in Path("docs").iterdir()}


def test_released_index_update_keeps_other_documents(capsys):
    rows_before = read_index_rows()
    Path("docs/kiln.txt").write_text("Sold.")
    assert main(["embed", "docs", "-o", "index", "--model", "cpu"]) == 0
    outcome = "unchanged" if POOLING_VERSION == CHUNKING_VERSION == 1 else "stale"
    assert f"0 new, 1 changed, 2 {outcome}" in capsys.readouterr().out
    assert read_index_rows()[:4].drop_columns("vector") == rows_before[:4].drop_columns("vector")
    vectors = [
        np.array(rows["vector"].to_pylist()[:4]) for rows in (read_index_rows(), rows_before)
    ]
    with np.load(Path("cpu", CANARY_FILE)) as canary:
        assert compute_cosines(*vectors).min() >= canary["min_cosine"]
    assert read_index_rows()["text"].to_pylist()[4:] == ["Sold."]
