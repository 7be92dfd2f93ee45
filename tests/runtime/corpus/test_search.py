"""Search from Python."""

import json
import os
import shutil
from pathlib import Path
from random import Random

import numpy as np
import pyarrow as pa
import pytest

from latechunk import Index, LatechunkError
from latechunk.core.vectors import convert_vectors, normalize_vectors
from latechunk.corpus.storage import index_writer, shard_writer, vector_cache  # noqa: F401 (before GROUP_BYTES is patched)
from support import read_index_rows, write_corpus


@pytest.fixture
def model(models):
    return models.get_embedder("modernbert-tiny", "int8")


@pytest.mark.parametrize("dtype", ["float32", "int8", "binary"])
@pytest.mark.parametrize("embedding_dim", [100, 1024])
def test_cosines_match_float64_reference(dtype, embedding_dim):
    generator = np.random.default_rng(0)
    stored = convert_vectors(generator.standard_normal((5000, embedding_dim), np.float32), dtype)
    [query] = normalize_vectors(generator.standard_normal((1, embedding_dim)))
    reference = (
        np.unpackbits(stored, 1, embedding_dim) * 2.0 - 1
        if dtype == "binary"
        else stored.astype(float)
    )
    norms = np.linalg.norm(reference, axis=1)
    matrix = vector_cache.ShardVectors(pa.array(["a"]), np.array([5000]), norms, stored)
    np.testing.assert_allclose(matrix.compute_cosines(query), reference @ query / norms, atol=1e-5)


def test_search_reads_passages_across_row_groups(embed, model, monkeypatch):
    monkeypatch.setattr(shard_writer, "GROUP_BYTES", 3000)
    write_corpus("a.jsonl", 40)
    embed("a.jsonl", "--dtype", "int8")
    rows = read_index_rows().to_pydict()
    scores = normalize_vectors(np.array(rows["vector"])) @ model.embed_queries(["ink"])[0]
    expected = dict(zip(zip(rows["document"], rows["chunk"], strict=True), scores, strict=True))
    hits = Index("index").search(model, "ink", k=99, supporting=99)
    actual = {(h.document, p.chunk): p.score for h in hits for p in (h.best, *h.supporting)}
    assert actual == pytest.approx(expected, abs=1e-5)
    assert [hit.score for hit in hits] == sorted((hit.score for hit in hits), reverse=True)


def test_open_index_and_cache_reload_when_directory_changes(embed, model, monkeypatch):
    monkeypatch.setattr(vector_cache, "_MIN_CACHED_BYTES", 0)
    cache = Path(os.environ["XDG_CACHE_HOME"])
    write_corpus("a.jsonl", 3)
    assert embed("a.jsonl") == embed("a.jsonl", output="other") == 0
    index = Index("index")
    assert index.search(model, "ink") == Index("other").search(model, "ink")
    assert len(list(cache.glob("*/*/*/part-*"))) == 2
    shutil.rmtree("other")
    write_corpus("a.jsonl", 5)
    embed("a.jsonl")
    assert len(index.search(model, "ink")) == 5
    assert len(list(cache.glob("*/*/*/part-*"))) == 1
    with pytest.raises(LatechunkError, match="k=0"):
        index.search(model, "ink", k=0)


def test_empty_chunk_scores_zero_in_binary_index(embed, model):
    Path("a.jsonl").write_text(json.dumps({"text": ["Ink.", "", "Map."]}))
    embed("a.jsonl", "--dtype", "binary")
    [hit] = Index("index").search(model, "ink")
    is_zero = {passage.text: passage.score == 0 for passage in (hit.best, *hit.supporting)}
    assert is_zero == {"Ink.": False, "": True, "Map.": False}


def test_flipped_bit_in_shard_is_reported_or_harmless(embed, model, capsys):
    write_corpus("a.jsonl", 2)
    embed("a.jsonl")
    [path] = Path("index").glob("*.parquet")
    content, expected = path.read_bytes(), Index("index").search(model, "ink")
    error_count = 0
    for bit in Random(0).sample(range(8 * len(content)), 300):
        damaged = bytearray(content)
        damaged[bit // 8] ^= 1 << bit % 8
        path.write_bytes(damaged)
        try:
            assert Index("index").search(model, "ink") == expected  # the checksum's own key
        except LatechunkError as error:
            assert str(path) in str(error)
            error_count += 1
    assert error_count > 290
    assert embed("a.jsonl") == 1
    assert f"{path} is damaged" in capsys.readouterr().err


def test_damaged_search_cache_is_rebuilt(embed, model, monkeypatch):
    monkeypatch.setattr(vector_cache, "_MIN_CACHED_BYTES", 0)
    write_corpus("a.jsonl", 3)
    embed("a.jsonl")
    expected = Index("index").search(model, "ink")
    [path] = Path(os.environ["XDG_CACHE_HOME"]).glob("*/*/*/part-*")
    content = path.read_bytes()
    flipped = content[:-99] + bytes([content[-99] ^ 64]) + content[-98:]
    for damaged in (b"", content[:64], content[:-3], flipped, bytes(len(content))):
        path.write_bytes(damaged)
        assert Index("index").search(model, "ink") == expected
        assert path.read_bytes() == content
