"""`latechunk embed` and `latechunk search`."""

import json
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from latechunk_bench.reporting.report import Report, Table
from latechunk_cli import main
from support import ROOT, start_server

FILES = {
    "docs/kiln.txt": "The kiln is fired on Fridays. It must cool slowly.\n\nCafé glaze cracks.\n",
    "docs/deep/ferry.md": "# Ferry\n\nIt leaves at seven. Tickets are sold on board.",
    "docs/empty.txt": "",
}


@pytest.fixture(autouse=True)
def input_files(working_directory):
    for name, text in {**FILES, "docs/.git/hidden.txt": "No.", "docs/logo.png": "\0"}.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text, encoding="utf-8")


def read_rows():
    return pq.read_table("index").to_pylist()


def run_search(capsys, *arguments):
    capsys.readouterr()
    assert main(["search", "index", *arguments, "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def test_embed_stores_span_and_vector_of_each_chunk(embed, models):
    assert embed("docs", "docs/kiln.txt") == 0
    assert list(read_rows()[0]) == ["document", "chunk", "start", "end", "text", "vector"]
    assert {row["document"] for row in read_rows()} == {"docs/kiln.txt", "docs/deep/ferry.md"}
    for name, text in FILES.items():
        document_rows = [row for row in read_rows() if row["document"] == name]
        [expected] = models.get_embedder("modernbert-tiny", "int8").embed_documents([text])
        assert [row["vector"] for row in document_rows] == expected.vectors.tolist()
        assert "".join(row["text"] for row in document_rows) == text
        assert all(text[row["start"] : row["end"]] == row["text"] for row in document_rows)


@pytest.mark.parametrize("dtype", ["float32", "int8", "binary"])
def test_search_ranks_documents_by_their_best_chunk(embed, models, capsys, dtype):
    embed("docs", "--dtype", dtype)
    [query] = models.get_embedder("modernbert-tiny", "int8").embed_queries(["tickets"])
    vectors = np.array([row["vector"] for row in read_rows()])
    if dtype == "binary":
        vectors = np.unpackbits(vectors.astype(np.uint8), axis=1) * 2.0 - 1
    scores = vectors @ query / np.linalg.norm(vectors, axis=1)
    ranked = [read_rows()[index] for index in np.argsort(-scores)]

    hits = run_search(capsys, "tickets")
    assert [hit["document"] for hit in hits] == list(dict.fromkeys(r["document"] for r in ranked))
    assert hits[0]["score"] == pytest.approx(scores.max(), abs=1e-5)
    for hit in hits:
        expected = [row["text"] for row in ranked if row["document"] == hit["document"]]
        assert [passage["text"] for passage in (hit["best"], *hit["supporting"])] == expected[:3]
    assert run_search(capsys, "tickets", "-k", "1") == hits[:1]


def test_embed_through_server_writes_same_index(embed, models, capsys):
    embed("docs")
    local_rows, hits = read_rows(), run_search(capsys, "kiln")
    address = models.get_server("modernbert-tiny", "int8").address
    assert main(["embed", "docs", "-o", "index", "--server", address]) == 0
    assert (read_rows(), run_search(capsys, "kiln")) == (local_rows, hits)


def test_embed_replaces_input_documents_and_keeps_others(embed):
    embed("docs")
    ferry_rows = [row for row in read_rows() if "ferry" in row["document"]]
    Path("docs/kiln.txt").write_text("Sold.")
    embed("docs/kiln.txt")
    assert [row["text"] for row in read_rows() if row not in ferry_rows] == ["Sold."]
    assert len(read_rows()) == len(ferry_rows) + 1


def test_index_rejects_other_vector_space_and_config(embed, models, capsys):
    embed("docs")
    before, other_bundle = read_rows(), str(models.get_bundle("tiny", "int8"))
    assert main(["search", "index", "kiln", "--model", other_bundle]) == 1
    assert main(["embed", "docs", "-o", "index", "--model", other_bundle]) == 1
    names = [models.get_embedder(shape, "int8").info.name for shape in ("modernbert-tiny", "tiny")]
    pattern = r"was made with the vector space of (\S+) .* not that of (\S+) "
    assert re.findall(pattern, capsys.readouterr().err) == [tuple(names)] * 2
    assert embed("docs", "--dtype", "int8") == 1
    assert "dtype float32, not int8" in capsys.readouterr().err
    assert read_rows() == before
    assert run_search(capsys, "kiln", "--model", str(models.get_bundle("modernbert-tiny", "float")))


@pytest.mark.parametrize(
    ("encoding", "line_end", "options"),
    [
        ("utf-8-sig", "\n", []),
        ("utf-8", "\r\n", []),
        ("utf-8", "\r", []),
        ("utf-16", "\r\n", []),
        ("cp1252", "\r\n", ["--encoding", "cp1252"]),
    ],
)
def test_encoding_and_line_ending_do_not_change_rows(embed, encoding, line_end, options):
    embed("docs/kiln.txt")
    clean = read_rows()
    Path("docs/kiln.txt").write_text(FILES["docs/kiln.txt"], encoding, newline=line_end)
    assert embed("docs/kiln.txt", *options) == 0
    assert read_rows() == clean


def test_embed_reports_unreadable_files_and_continues(embed, capsys):
    Path("docs/kiln.txt").write_bytes(b"Fine.\nCaf\xe9.")
    Path("docs/core").write_bytes(b"\0")
    assert embed("docs", "docs/logo.png", "docs/core") == 1
    errors = capsys.readouterr().err
    assert "docs/kiln.txt, line 2, is not utf-8 text" in errors
    assert "docs/logo.png is an image file" in errors
    assert "docs/core, line 1, contains NUL bytes" in errors
    assert {row["document"] for row in read_rows()} == {"docs/deep/ferry.md"}


def test_search_sanitizes_escape_sequences_in_text(embed, capsys):
    Path("note.txt").write_text("Clear \x1b[2J the screen.")
    embed("note.txt")
    main(["search", "index", "screen"])
    assert "Clear \ufffd[2J the screen." in capsys.readouterr().out


def test_commands_sanitize_names_and_errors(embed, capsys):
    name = "a\x1b[2J\u202e\x9b\r"
    Path(f"{name}.txt").write_text("Reversed \u202e text.")
    assert embed(f"{name}.txt") == main(["search", "index", "text"]) == 0
    assert embed(f"{name}.md") == main(["delete", "index", "--id-prefix", f"b{name}"]) == 1
    with pytest.raises(SystemExit):
        main(["search", "index", "text", name])
    Report("Title", [name], [Table(name, [name], [[name]])]).print()
    output = "".join(capsys.readouterr())
    assert output.count("a\ufffd[2J\ufffd\ufffd") == 8
    assert not set(output) & set("\x1b\u202e\x9b\r")


def test_search_exits_quietly_when_its_reader_has_exited(embed):
    embed("docs")
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "latechunk", "search", "index", "glaze"]
    result = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE, timeout=120)
    os.close(writer)
    assert (result.returncode, result.stderr) == (141, b"")


def test_search_names_recorded_server_and_withholds_api_key(models, monkeypatch, capsys):
    monkeypatch.setenv("LATECHUNK_API_KEY", "key")
    with start_server(models.get_bundle("modernbert-tiny", "int8"), api_key="key") as server:
        assert main(["embed", "docs", "-o", "index", "--server", server.address]) == 0
        capsys.readouterr()
        assert main(["search", "index", "kiln"]) == 1
        notice, error = capsys.readouterr().err.splitlines()
        assert notice.startswith(f"latechunk: sending the query to {server.address}")
        assert error.endswith(f"pass --server {server.address}")
        assert main(["search", "index", "kiln", "--server", server.address]) == 0


def test_search_escapes_text_for_ascii_terminal(embed):
    embed("docs/kiln.txt")
    command = [sys.executable, "-m", "latechunk", "search", "index", "glaze"]
    output = subprocess.check_output(command, env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert rb"Caf\xe9 glaze cracks." in output


def test_empty_index_has_no_hits(embed, capsys):
    assert embed("docs/empty.txt") == 0
    assert "1 of those embedded had no text" in capsys.readouterr().out
    assert run_search(capsys, "anything") == []


def test_commands_report_missing_input_and_index(embed, capsys):
    assert embed("missing.txt") == 1
    assert main(["search", "docs", "kiln"]) == 1
    errors = capsys.readouterr().err
    assert "missing.txt does not exist" in errors
    assert "docs is not an index" in errors


def test_embed_excludes_index_from_input_directory(embed, capsys):
    assert embed(".") == embed(".") == 0
    assert "0 documents into index: 0 chunks" in capsys.readouterr().out
    assert len({row["document"] for row in read_rows()}) == 2


def test_embed_rejects_output_directory_with_other_files(embed, capsys):
    Path("index").mkdir()
    Path("index/thesis.tex").write_text("Mine.")
    assert embed("docs") == 1
    pq.write_table(pa.table({"mine": [1]}), "index/part-00000.parquet")
    assert embed("docs") == 1
    errors = capsys.readouterr().err
    assert "is not an index and contains thesis.tex" in errors
    assert "part-00000.parquet is damaged, or is not an index shard" in errors


@pytest.mark.parametrize("dtype", ["float32", "int8", "binary"])
def test_pandas_polars_and_duckdb_read_index(embed, dtype):
    import duckdb
    import pandas
    import polars

    embed("docs", "--dtype", dtype)
    expected = [(row["text"], row["vector"]) for row in read_rows()]
    frame = pandas.read_parquet("index")
    assert list(zip(frame.text, map(list, frame.vector), strict=True)) == expected
    assert polars.read_parquet("index").select("text", "vector").rows() == expected
    assert duckdb.sql("SELECT text, vector FROM 'index/*.parquet'").fetchall() == expected


def test_vector_database_example_matches_search(embed, capsys):
    embed("docs")
    [best, *_] = run_search(capsys, "tickets")
    runpy.run_path(str(ROOT / "examples/vector_database.py"))["main"]("index", "base", "tickets")
    first = capsys.readouterr().out.splitlines()[0]
    assert first == f"{best['score']:.3f} {best['document']}: {best['best']['text'].strip()}"


def test_progress_bar_shows_throughput_and_remaining_time(embed, capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    embed("docs")
    output = capsys.readouterr()
    assert re.search(r"100%.* left, 3 documents, [\d,]+ tokens/s", output.err)
    assert "other suffixes: 1 .png" in output.out


def test_checkpoint_is_exported_into_cache_once(models, capsys):
    checkpoint = str(models.get_checkpoint("modernbert-tiny"))
    assert main(["embed", "docs", "-o", "index", "--model", checkpoint]) == 0
    assert "Exporting" in capsys.readouterr().err
    assert main(["search", "index", "kiln"]) == 0
    assert "Exporting" not in capsys.readouterr().err
