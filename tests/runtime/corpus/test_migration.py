"""An index as the input of `embed`."""

import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from latechunk.corpus.storage import index_writer
from latechunk_cli import main
from support import read_index_rows, read_indexed_documents, write_corpus, write_files


def test_migration_equals_embedding_original_files(embed, models, capsys):
    table = {
        "raw": "The gate sticks in winter. Oil it twice a year.  \n",
        "ready": ["Two sentences. One chunk.", "", "And another one, which is rather long."],
        "single": ["One given chunk. It stays whole."],
        "empty": "",
        "blank": " \n",
        "none": [],
    }
    write_files({"docs/a.md": "# Kiln\n\nIt is fired on Fridays. Cool it.", "docs/t.jsonl": table})
    write_files({"docs/rows.csv": "text\nA row."})
    embed("docs", output="old")
    flags = ["--model", str(models.get_bundle("tiny", "float")), "--chunk-size", "4"]
    assert main(["embed", "old", "-o", "index", *flags]) == 0
    assert main(["embed", "docs", "-o", "clean", *flags]) == 0
    assert read_index_rows() == read_index_rows("clean")

    write_files({"docs/a.md": "Sold.", "docs/t.jsonl": {"ready": table["ready"]}})
    assert main(["embed", str(Path("docs").resolve()), "-o", "index", "--prune", *flags]) == 0
    assert "0 new, 1 changed, 2 unchanged, 5 missing" in capsys.readouterr().out
    assert list(read_indexed_documents()) == ["docs/a.md", "docs/rows.csv:1", "ready"]


def test_interrupted_migration_resumes(embed, capsys):
    write_corpus("a.jsonl", 20)
    embed("a.jsonl", output="old")

    def add_chunks(self, chunks, original=index_writer.IndexWriter.add_chunks):
        if chunks.name == "12":
            raise KeyboardInterrupt
        original(self, chunks)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(index_writer.IndexWriter, "add_chunks", add_chunks)
        assert embed("old") != 0
    assert embed("old") == 0
    assert "8 new, 0 changed, 12 unchanged" in capsys.readouterr().out
    assert read_index_rows() == read_index_rows("old")


def test_repeated_migration_replaces_and_prunes_only_its_copies(embed, capsys):
    write_files({"a.txt": "A.", "t.jsonl": {1: "One."}, "other.jsonl": {2: "Other.", 3: "Three."}})
    embed("a.txt", "t.jsonl", output="old")
    assert embed("other.jsonl") == embed("old") == 0
    main(["delete", "old", "a.txt"])
    write_files({"t.jsonl": {1: "Edited."}})
    embed("t.jsonl", "--id-prefix", "t/", output="old")
    assert embed("old", "--prune") == 0
    assert read_indexed_documents() == {"2": "Other.", "3": "Three.", "t/1": "Edited."}

    write_files({"u.jsonl": {2: "Two."}})
    embed("u.jsonl", output="old")
    assert embed("old") == 1
    assert "old, document '2', would replace" in capsys.readouterr().err
    assert embed("old", "--replace") == 0
    assert read_indexed_documents()["2"] == "Two."


def test_damaged_input_shard_is_reported_and_prunes_nothing(embed, monkeypatch, capsys):
    monkeypatch.setattr(index_writer, "_MAX_SHARD_DOCUMENTS", 1)
    write_files({"t.jsonl": {1: "One.", 2: "Two."}})
    embed("t.jsonl", output="old")
    embed("old")
    Path("old/part-00000001.parquet").write_bytes(b"")
    assert embed("old", "--prune") == embed("old", output="partial") == 1
    assert "part-00000001.parquet is damaged" in capsys.readouterr().err
    assert read_indexed_documents() == {"1": "One.", "2": "Two."}
    assert read_indexed_documents("partial") == {"2": "Two."}


def test_invalid_migration_is_rejected(embed, capsys):
    write_files({"a.txt": "A."})
    embed("a.txt", output="old")
    for arguments, output, message in [
        (["old"], "./old", "must be outside the input index"),
        (["a.txt", "old"], "index", "must be the only input path"),
        (["old", "--id-prefix", "x"], "index", "takes no --id-prefix"),
    ]:
        assert embed(*arguments, output=output) == 1
        assert message in capsys.readouterr().err
    assert not Path("index").exists()

    shutil.rmtree("old")
    Path("old").mkdir()
    pq.write_table(pa.table({"id": [1], "text": ["Spark."]}), "old/part-00000001.parquet")
    assert embed("old") == 0
    assert read_indexed_documents() == {"1": "Spark."}
