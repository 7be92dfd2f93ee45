"""A stand-in bundle and a format 1 index written by the first release, with the source texts."""

import json
import tarfile
from pathlib import Path

import pytest

from latechunk import Embedder, Index
from latechunk.bundle.manifest import Manifest
from latechunk.core.requests import CHUNKING_VERSION, POOLING_VERSION
from latechunk_cli import main
from latechunk_export import export, write_stand_in
from support import read_index_rows


@pytest.fixture(autouse=True)
def released_directory(tmp_path, monkeypatch):
    with tarfile.open(Path(__file__).with_name("format-1.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)


def test_released_index_is_searched_and_updated(capsys):
    rows_before = read_index_rows()
    assert main(["search", "index", "kiln", "--json"]) == 0
    assert len(json.loads(capsys.readouterr().out)) == 3

    Path("docs/kiln.txt").write_text("Sold.")
    assert main(["embed", "docs", "-o", "index", "--model", "bundle", "--dtype", "int8"]) == 0
    outcome = "unchanged" if POOLING_VERSION == CHUNKING_VERSION == 1 else "stale"
    assert f"0 new, 1 changed, 2 {outcome}" in capsys.readouterr().out
    assert read_index_rows()[:4].drop_columns("vector") == rows_before[:4].drop_columns("vector")
    with Embedder("bundle") as model:
        texts = [Path("docs", name).read_text() for name in ("bees.txt", "ferry.txt")]
        documents = model.embed_documents(texts, dtype="int8")
    current = [vector for document in documents for vector in document.vectors.tolist()]
    expected = current if outcome == "stale" else rows_before["vector"].to_pylist()[:4]
    assert read_index_rows()["vector"].to_pylist()[:4] == expected
    assert read_index_rows()["text"].to_pylist()[4:] == ["Sold."]


def test_new_export_matches_released_index_and_keeps_its_window():
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    write_stand_in("model", "modernbert-tiny", layers=2, max_position_embeddings=256, **sizes)
    export("model", "new-bundle", precision="float", progress=False)
    assert main(["search", "index", "kiln", "--model", "new-bundle"]) == 0
    assert Index("index").settings.window > Manifest.read(Path("new-bundle")).window
    Path("docs/kiln.txt").write_text("Sold. " * 50)
    assert main(["embed", "docs", "-o", "index", "--model", "new-bundle", "--dtype", "int8"]) == 0
    with Embedder("new-bundle") as model:
        [expected] = model.embed_documents(["Sold. " * 50], dtype="int8", window=256)
    assert expected.tokens > model.info.window
    assert read_index_rows()["vector"].to_pylist()[4:] == expected.vectors.tolist()
