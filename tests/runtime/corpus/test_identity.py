"""What names a document, when a run may replace it, and how it is deleted."""

import gzip
import os
import shutil
import sys
from pathlib import Path

import pytest

from latechunk.corpus.storage import vector_cache
from latechunk_cli import main
from support import read_indexed_documents, write_files


def test_same_name_from_another_directory_is_not_replaced(embed, monkeypatch, capsys):
    write_files({"a/README.md": "First.", "b/README.md": "Second."})
    index = str(Path("index").resolve())
    monkeypatch.chdir("a")
    assert embed(".", output=index) == 0
    monkeypatch.chdir("../b")
    assert embed(".", "--prune", output=index) == 1
    assert "a/README.md: give --id-prefix to keep both, or --replace" in capsys.readouterr().err
    assert read_indexed_documents(index) == {"README.md": "First."}
    assert embed(".", "--id-prefix", "b/", output=index) == embed(".", output=index) == 0
    assert read_indexed_documents(index) == {"README.md": "First.", "b/README.md": "Second."}


def test_same_id_from_another_table_is_replaced_only_on_request(embed, capsys):
    write_files({"d/jan.jsonl": {1: "January."}})
    embed("d")
    write_files({"d/feb.jsonl": {1: "February.", 2: "More."}})
    assert embed("d/feb.jsonl") == embed("d", "--prune") == 1
    assert read_indexed_documents() == {"1": "January.", "2": "More."}
    assert embed("d/feb.jsonl", "--replace") == 0
    assert read_indexed_documents() == {"1": "February.", "2": "More."}
    assert embed("d/feb.jsonl", "--id-prefix", "feb/") == 0
    assert "2 renamed" in capsys.readouterr().out
    assert read_indexed_documents() == {"feb/1": "February.", "feb/2": "More."}


def test_identical_copy_does_not_take_over_document(embed, capsys):
    write_files({"a.jsonl": {1: "Same."}, "b.jsonl": {1: "Same."}})
    assert embed("a.jsonl") == embed("b.jsonl") == 0
    assert "Already stored from another source" in capsys.readouterr().out
    write_files({"b.jsonl": {1: "Edited."}})
    assert embed("b.jsonl") == 1
    assert read_indexed_documents() == {"1": "Same."}


def test_every_spelling_of_path_is_one_document(embed, monkeypatch):
    write_files({"a/x.md": "One.", "a/t.csv": "text\nRow."})
    index = str(Path("index").resolve())
    Path("link").symlink_to("a")
    embed("a")
    monkeypatch.chdir("a")
    for number, path in enumerate([".", str(Path.cwd()), "../link", f"file://{Path.cwd()}"]):
        write_files({"x.md": f"Text {number}.", "t.csv": f"text\nRow {number}."})
        assert embed(path, output=index) == 0
        assert read_indexed_documents(index) == {
            "a/x.md": f"Text {number}.",
            "a/t.csv:1": f"Row {number}.",
        }


def test_undecodable_file_name_keeps_its_identity(embed, capsys):
    name = os.fsdecode(b"docs/caf\xe9 100%.txt")
    write_files({name: "One.", "docs/a.txt": "A."})
    assert embed("docs") == embed(str(Path("docs").resolve()), "--prune") == 0
    assert "2 unchanged, 0 missing" in capsys.readouterr().out
    assert main(["delete", "index", "--source", name]) == 0
    assert list(read_indexed_documents()) == ["docs/a.txt"]


def test_update_follows_moved_project_renamed_table_and_retargeted_link(embed, monkeypatch):
    write_files({"old/v1/x.md": "One.", "old/v2/x.md": "Two.", "old/a.jsonl": {1: "Row."}})
    monkeypatch.chdir("old")
    Path("current").symlink_to("v1")
    embed("current", "a.jsonl")
    monkeypatch.chdir("..")
    shutil.move("old", "new")
    monkeypatch.chdir("new")
    Path("current").unlink()
    Path("current").symlink_to("v2")
    Path("a.jsonl").rename("b.jsonl")
    assert embed("current", "b.jsonl") == 0
    write_files({"b.jsonl": {1: "Edited."}})
    assert embed("b.jsonl") == 0
    assert read_indexed_documents() == {"current/x.md": "Two.", "1": "Edited."}


def test_pipe_replaces_only_under_its_id_prefix(embed, monkeypatch):
    def embed_piped(records, *options):
        write_files({"piped": records})
        with Path("piped").open() as piped:
            monkeypatch.setattr(sys, "stdin", piped)
            return embed("-", *options)

    assert embed_piped({1: "January."}) == embed_piped({1: "January."}) == 0
    assert embed_piped({1: "February."}) == embed_piped({3: "Other."}, "--prune") == 1
    assert embed_piped({1: "One.", 2: "Two."}, "--id-prefix", "db/") == 0
    assert embed_piped({1: "Edited."}, "--id-prefix", "db/", "--prune") == 0
    for format_name in ("jsonl", "csv", "text"):
        assert embed_piped({}, "--id-prefix", "db/", "--prune", "--format", format_name) == 1
    assert read_indexed_documents() == {"1": "January.", "db/1": "Edited."}


@pytest.mark.parametrize("pattern", ["docs", "docs/*", "docs/**/*.*"])
def test_missing_documents_are_reported_and_pruned(embed, capsys, pattern):
    write_files(
        {"docs/a.txt": "A.", "docs/sub/b.txt": "B.", "docs/c.txt": "C.", "docs2/d.txt": "D."}
    )
    write_files({"docs/t.jsonl": {1: "One.", 2: "Two."}})
    embed("docs", "docs2")
    shutil.rmtree("docs/sub")
    Path("docs2/d.txt").unlink()
    write_files({"docs/a.txt": "Edited.", "docs/e.txt": "E.", "docs/t.jsonl": {1: "One."}})
    assert embed(pattern) == 0
    summary = capsys.readouterr().out
    assert "1 new, 1 changed, 2 unchanged, 2 missing, 0 skipped." in summary
    assert "(--prune deletes them): 2, docs/sub/b.txt\n" in summary
    assert "`latechunk delete --source`): docs2/d.txt\n" in summary
    assert len(read_indexed_documents()) == 7
    assert embed(pattern, "--prune") == 0
    assert list(read_indexed_documents()) == [
        "1",
        "docs/a.txt",
        "docs/c.txt",
        "docs/e.txt",
        "docs2/d.txt",
    ]


def test_prune_keeps_documents_of_unreadable_and_unselected_files(embed):
    write_files({"docs/a.txt": "A.", "docs/t.jsonl": {1: "One.", 2: "Two."}})
    embed("docs")
    expected = read_indexed_documents()
    assert embed("docs", "--format", "jsonl", "--prune") == 0
    Path("docs/a.txt").write_bytes(b"\xff")
    Path("docs/t.jsonl").write_text('{"id": 1, "text": "One."}\n{"id": 2, "te')
    assert embed("docs", "--prune") == 1
    assert read_indexed_documents() == expected


@pytest.mark.parametrize(
    ("name", "content", "empty_table"),
    [
        ("t.csv.gz", b"id,text\n1,One.\n", b"id,text\n"),
        ("t.jsonl.gz", b'{"id":1,"text":"One."}', b"[]"),
    ],
)
def test_prune_keeps_documents_of_blank_table(embed, capsys, name, content, empty_table):
    Path(name).touch()
    assert embed(name, "--prune") == 0  # no stored document is at risk
    Path(name).write_bytes(gzip.compress(content))
    embed(name)
    for blank in (b"", *map(gzip.compress, (b"", b"\xef\xbb\xbf", b" \r\n\n", b"1,One.\n"))):
        Path(name).write_bytes(blank)
        assert embed(name, "--prune") == 1
        assert f"skipped: {name}" in capsys.readouterr().err
        assert read_indexed_documents() == {"1": "One."}
    Path(name).write_bytes(gzip.compress(empty_table))
    assert embed(name, "--prune") == 0
    assert read_indexed_documents() == {}


def test_delete_removes_documents_from_index_and_search_cache(embed, monkeypatch, capsys):
    monkeypatch.setattr(vector_cache, "_MIN_CACHED_BYTES", 0)
    write_files({"docs/a.txt": "A.", "docs2/secret.txt": "B.", "t.jsonl": {1: "One.", 2: "Two."}})
    embed("docs", "docs2")
    embed("t.jsonl", "--id-prefix", "t/")
    main(["search", "index", "query"])

    def is_cached():
        paths = Path(os.environ["XDG_CACHE_HOME"]).glob("*/*/*/part-*")
        return any(b"secret.txt" in path.read_bytes() for path in paths)

    assert main(["delete", "index", "docs2/secret.txt", "typo"]) == main(["delete", "index"]) == 1
    assert "nothing was deleted, because no document in index matches 'typo'" in (
        capsys.readouterr().err
    )
    assert is_cached()
    for selector, remaining in [
        (["--source", "./docs"], ["docs2/secret.txt", "t/1", "t/2"]),
        (["docs2/secret.txt"], ["t/1", "t/2"]),
        (["--id-prefix", "t/"], []),
    ]:
        assert main(["delete", "index", *selector]) == 0
        assert list(read_indexed_documents()) == remaining
    assert not is_cached()
    assert main(["search", "index", "query"]) == 0
    assert "The index is empty." in capsys.readouterr().out
