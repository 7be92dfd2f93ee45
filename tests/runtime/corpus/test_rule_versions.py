"""Documents that were embedded under other pooling or chunking rules."""

import dataclasses
import json
import warnings
from pathlib import Path

import pytest

from latechunk import Index
from latechunk.bundle.manifest import Manifest
from latechunk.corpus.search import StaleIndexWarning
from latechunk.embedder.embedder import Embedder
from latechunk_cli import main
from support import read_index_rows


@pytest.fixture
def embed_with_other_rules(embed):
    """Rules that also give other vectors and chunks, as a real change of version does."""

    def embed_documents(field, *arguments):
        def get_info(self, device, original=Manifest.create_model_info):
            info = original(self, device)
            return dataclasses.replace(info, **{field: getattr(info, field) + 1})

        def submit(self, sections, params, original=Embedder.submit):
            if field == "chunking_version":
                return original(self, sections, dataclasses.replace(params, chunk_size=2))
            changed = [
                dataclasses.replace(section, context_before=["Other."]) for section in sections
            ]
            return original(self, changed, params)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Manifest, "create_model_info", get_info)
            patch.setattr(Embedder, "submit", submit)
            assert embed(*arguments) == 0

    return embed_documents


@pytest.mark.parametrize(
    ("field", "stale_names"),
    [("pooling_version", "a.txt, raw, ready"), ("chunking_version", "a.txt, raw")],
)
def test_embed_names_and_reembeds_stale_documents(
    embed, embed_with_other_rules, models, capsys, field, stale_names
):
    records = [
        {"id": "raw", "text": "The gate sticks. Oil it."},
        {"id": "ready", "text": ["A", "b"]},
    ]
    Path("a.txt").write_text("The kiln is fired on Fridays. It must cool slowly.")
    Path("b.jsonl").write_text("\n".join(map(json.dumps, records)))
    embed("a.txt", "b.jsonl", output="clean")
    embed_with_other_rules(field, "a.txt", "b.jsonl")
    assert read_index_rows() != read_index_rows("clean")
    stale_count, model = len(stale_names.split()), models.get_embedder("modernbert-tiny", "int8")

    with pytest.warns(StaleIndexWarning, match=f"{stale_count} of the 3 documents"):
        assert len(Index("index").search(model, "kiln")) == 3
    assert main(["search", "index", "kiln"]) == 0
    assert f"latechunk: {stale_count} of the 3 documents in index" in capsys.readouterr().err

    Path("b.jsonl").unlink()  # its documents are rebuilt from the index's own chunks
    assert embed("a.txt") == 0
    output = capsys.readouterr()
    assert output.err.startswith(f"latechunk: {stale_count} documents are stale")
    assert output.err.endswith(f": {stale_names}\n")
    assert f"0 new, 0 changed, {stale_count} stale" in output.out
    assert read_index_rows() == read_index_rows("clean")
    with warnings.catch_warnings(action="error"):
        Index("index").search(model, "kiln")
    assert embed("a.txt") == 0
    assert "stale" not in "".join(capsys.readouterr())
