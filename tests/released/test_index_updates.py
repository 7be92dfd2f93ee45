"""Updates of the format 1 and 2 indexes, which record neither sources nor rule versions."""

import json
import shutil
import tarfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from latechunk_cli import main
from support import read_index_rows

NAMES = ["docs/bees.txt", "docs/ferry.txt", "docs/kiln.txt"]


@pytest.fixture(params=[1, 2])
def run_embed(request, tmp_path, monkeypatch):
    with tarfile.open(Path(__file__).with_name(f"format-{request.param}.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    bundle, dtype = ("bundle", "int8") if request.param == 1 else ("cpu", "float32")
    flags = ["--model", str(tmp_path / bundle), "--dtype", dtype]
    return lambda *paths, output="index": main(
        ["embed", *paths, "-o", str(tmp_path / output), *flags]
    )


def list_documents(index="index"):
    return [row["document"] for row in read_index_rows(index).to_pylist() if row["chunk"] == 0]


def rename_documents(new_names):
    """Replace the index's document names, to reproduce what its release wrote for other inputs."""
    [path] = Path("index").glob("*.parquet")
    table, metadata = pq.read_table(path), pq.read_metadata(path).metadata
    renamed = dict(zip(NAMES, new_names, strict=True))
    column = pa.array([renamed[name] for name in table["document"].to_pylist()])
    with pq.ParquetWriter(path, table.schema) as writer:
        writer.write_table(table.set_column(0, "document", column))
        if stored_entries := metadata.get(b"latechunk.documents"):
            entries = [[renamed[name], *rest] for name, *rest in json.loads(stored_entries)]
            writer.add_key_value_metadata({"latechunk.documents": json.dumps(entries)})


def test_released_index_update_equals_new_index(run_embed):
    Path("docs/kiln.txt").write_text("Sold.")
    assert run_embed("docs") == run_embed("docs", output="clean") == 0
    actual, expected = read_index_rows(), read_index_rows("clean")
    assert actual.drop_columns("vector").equals(expected.drop_columns("vector"))
    assert list_documents() == NAMES


@pytest.mark.parametrize("working_directory", [".", "docs"])
def test_released_names_survive_another_path_spelling(run_embed, monkeypatch, working_directory):
    index, documents = Path("index").resolve(), Path("docs").resolve()
    Path("docs/kiln.txt").write_text("Sold.")
    monkeypatch.chdir(working_directory)
    assert run_embed(str(documents)) == 0
    assert list_documents(index) == NAMES
    assert read_index_rows(index)["text"][-1].as_py() == "Sold."


def test_released_float_ids_are_not_duplicated(run_embed, capsys):
    rename_documents(["1.0", "2.0", "3.0"])
    Path("a.csv").write_text("id,text\n1.0,One.\n2.0,Two.\n")
    assert run_embed("a.csv", "--prune") == 0
    assert "--no-source`): 3.0\n" in capsys.readouterr().out
    assert list_documents() == ["1.0", "2.0", "3.0"]
    assert main(["delete", "index", "--no-source"]) == 0
    assert read_index_rows()["text"].to_pylist() == ["One.", "Two."]


def test_prune_removes_deleted_file_from_released_index(run_embed):
    Path("docs/bees.txt").unlink()
    assert run_embed("docs", "--prune") == 0
    assert list_documents() == NAMES[1:]


def test_released_index_migrates_and_is_updated_from_its_files(run_embed, capsys):
    shutil.copy(next(Path("index").glob("*.parquet")), "index/part-00000009.parquet")
    assert run_embed("index", "--chunk-size", "4", output="new") == 0
    assert run_embed("docs", "--chunk-size", "4", output="clean") == 0
    assert read_index_rows("new") == read_index_rows("clean")
    Path("docs/kiln.txt").write_text("Sold.")
    assert run_embed(str(Path("docs").resolve()), "--chunk-size", "4", output="new") == 0
    assert "0 new, 1 changed, 2 unchanged" in capsys.readouterr().out
    assert list_documents("new") == NAMES


def test_duplicates_of_interrupted_released_job_are_removed(run_embed):
    shutil.copy(next(Path("index").glob("*.parquet")), "index/part-00000009.parquet")
    assert run_embed("docs/kiln.txt") == 0
    assert list_documents() == NAMES
