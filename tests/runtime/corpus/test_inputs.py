"""The input formats of `latechunk embed`, valid and invalid."""

import csv
import gzip
import io
import json
import os
import sys
from pathlib import Path

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from latechunk.corpus.readers import table_rows
from latechunk.corpus.readers.records import read_records
from latechunk.corpus.readers.tables import ReaderConfig
from latechunk.errors import LatechunkError
from latechunk.io.files import InputFile, find_files
from record_reading import read_documents
from support import read_index_rows

DOCUMENTS = {"007": 'Café; "open", at 9.\n\nIt costs £5.', "b": "Tabs\tand | bars."}
RECORDS = [{"id": name, "text": text} for name, text in DOCUMENTS.items()]
JSON_LINES = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)


def encode_csv(separator=",", header=("id", "text"), blank_rows=()):
    stream = io.StringIO()
    first, second = DOCUMENTS.items()
    rows = [*blank_rows, header, first, *blank_rows, second, *blank_rows]
    csv.writer(stream, delimiter=separator, lineterminator="\n").writerows(rows)
    return stream.getvalue()


def encode_parquet(records):
    stream = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(records), stream)
    return stream.getvalue()


VARIANTS = {
    "plain.jsonl": JSON_LINES,
    "packed.jsonl.gz": gzip.compress(JSON_LINES.encode()),
    "joined.json": "".join(f"\ufeff{line}\r\n\r\n" for line in JSON_LINES.splitlines()),
    "powershell.jsonl": JSON_LINES.encode("utf-16"),
    "plain.csv": encode_csv(),
    "typed.csv": encode_csv().replace("007,", "007, ").replace("b,", "b, "),
    "EXCEL.CSV": encode_csv(";", ("ID", " Text")).replace("\n", "\r\n").encode("utf-8-sig"),
    "unicode.csv": ("\ufeff" + encode_csv("\t")).encode("utf-16-be"),
    "mac.csv": encode_csv("|").replace("\n", "\r"),
    "gaps.tsv.gz": gzip.compress(encode_csv("\t", blank_rows=[(), ("", "")]).encode()),
    "plain.parquet": encode_parquet(RECORDS),
    "capitals.parquet": encode_parquet(
        [{"Id": k, "TEXT": v, "x": 1} for k, v in DOCUMENTS.items()]
    ),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_file_variant_gives_clean_documents(name):
    assert read_documents(name, VARIANTS[name]) == (DOCUMENTS, [])


def test_legacy_encoding_requires_encoding_option():
    content = encode_csv().encode("cp1252")
    assert read_documents("a.csv", content, encoding="cp1252") == (DOCUMENTS, [])
    documents, [error] = read_documents("a.csv", content)
    assert list(documents) == ["b"]
    assert error.startswith("a.csv, lines 2 to 4, is not utf-8")
    text = "JOSÉ’S DINER"  # its cp1252 bytes are also valid UTF-8
    assert read_documents("a.txt", text.encode("cp1252"), encoding="cp1252") == (
        {"a.txt": text},
        [],
    )
    with pytest.raises(LatechunkError, match="'klingon' is unknown"):
        ReaderConfig(encoding="klingon")


def test_columns_are_configurable_and_id_is_optional():
    content = encode_csv(header=("key", "body"))
    assert read_documents("a.csv", content, id_column="Key", text_column="body") == (DOCUMENTS, [])
    assert list(read_documents("a.csv", content, text_column="body")[0]) == ["a.csv:1", "a.csv:2"]
    assert read_documents("a.csv", "text\nOne; two\n") == ({"a.csv:1": "One; two"}, [])
    assert read_documents("a.csv", content, format="text") == ({"a.csv": content}, [])
    assert read_documents("a.parquet", encode_parquet([{"id": 3.0, "text": "A"}])) == (
        {"3": "A"},
        [],
    )


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"id": "x", "text": "cut', "is not JSON Lines (Invalid control character"),
        (b'"a string"', "is not a JSON object"),
        (b"[" * 100_000, "is not JSON Lines"),
        (b'{"id": "x"}', "has no column text, but ['id']"),
        (b'{"id": "x", "text": null}', "has null in text"),
        (b'{"id": "x", "text": ["a", 5]}', "has 5 in text"),
        (b'{"id": " ", "text": "a"}', "is blank or not valid Unicode"),
        (b'{"id": "\\ud83d", "text": "a"}', "is blank or not valid Unicode"),
        (b'{"id": 1.5, "text": "a"}', "must be a string or an integer"),
        (b'{"id": "x", "text": "caf\xe9"}', "is not utf-8 text"),
    ],
    ids=range(10),
)
def test_jsonl_reader_reports_invalid_line_and_continues(line, cause):
    first, second = JSON_LINES.encode().splitlines()
    documents, [error] = read_documents("a.jsonl", b"\n".join([first, line, second]))
    assert documents == DOCUMENTS
    assert error.startswith("a.jsonl, line 2, ")
    assert cause in error


@pytest.mark.parametrize(
    ("name", "content", "expected_names", "message"),
    [
        (
            "a.csv",
            "id,text\n1,a,b\n2,c",
            ["2"],
            "a.csv, line 2, has 3 fields, but the header has 2",
        ),
        ("a.csv", "id,body\n1,a", [], "a.csv, line 1, has no column text"),
        ("a.csv", "text,text\na,b", [], "a.csv, line 1, has the column text 2 times"),
        ("a.csv", "id,text".encode("utf-16-le"), [], "a.csv, line 1, contains NUL bytes"),
        ("a.jsonl.gz", VARIANTS["packed.jsonl.gz"][:-20], [], "could not read a.jsonl.gz"),
        ("a.parquet", VARIANTS["plain.parquet"][:-20], [], "could not read a.parquet"),
    ],
    ids=range(6),
)
def test_invalid_table_error_names_file_and_cause(name, content, expected_names, message):
    documents, [error] = read_documents(name, content)
    assert (list(documents), error[: len(message)]) == (expected_names, message)


def test_line_above_length_limit_is_rejected(monkeypatch):
    monkeypatch.setattr(table_rows, "MAX_CHARACTERS", 20)
    assert "line 1, has more than 20 characters" in read_documents("a.jsonl", JSON_LINES)[1][0]


def test_find_files_expands_paths_globs_and_urls():
    for name in ("in/a.txt", "in/b[1].txt", "in/sub/c.md", "in/.git/d.txt", "in/e.png"):
        for prefix in ("", "memory://store/"):
            with fsspec.open(prefix + name, "w", auto_mkdir=True) as file:
                file.write(name)
    Path("in/link.txt").symlink_to("a.txt")

    def list_names(*patterns):
        return [file.name for file in find_files(patterns, [".txt", ".md"]).files]

    assert list_names("./in/") == ["in/a.txt", "in/b[1].txt", "in/sub/c.md"]
    assert list_names("in/**/*.txt") == ["in/a.txt", "in/b[1].txt"]
    assert list_names("../home/in/**/*.txt", "in/.*/*") == [
        *list_names("in/*.txt"),
        "in/.git/d.txt",
    ]
    assert list_names("in/b[1].txt", "in/s*") == ["in/b[1].txt", "in/sub/c.md"]
    [remote] = find_files(["memory://store/in/*/*.md"], []).files
    assert (remote.name.endswith("store/in/sub/c.md"), remote.read_text()) == (True, "in/sub/c.md")
    assert len(list_names("memory://store/in")) == 3
    with pytest.raises(LatechunkError, match=r"^could not list nosuch://host/a: (?!.*secret)"):
        list_names("nosuch://me:secret@host/a?signature=secret")


@pytest.mark.parametrize(("content", "format_name"), [('{"text": "%s"}', None), ("%s", "text")])
def test_documents_from_two_pipes_do_not_replace_each_other(monkeypatch, content, format_name):
    names = set()
    for text in ("One.", "Two."):
        Path("piped").write_text(content % text)
        with Path("piped").open() as piped:
            monkeypatch.setattr(sys, "stdin", piped)
            [record] = read_records(
                InputFile("standard input", "-", None), ReaderConfig(format_name)
            )
        assert record.content == text
        names.add(record.name)
    assert len(names) == 2


def test_named_pipe_is_read():
    reader, writer = os.pipe()
    os.write(writer, JSON_LINES.encode())
    os.close(writer)
    with os.fdopen(reader):
        [file] = find_files([f"/dev/fd/{reader}"], []).files
        assert [record.name for record in read_records(file, ReaderConfig("jsonl"))] == list(
            DOCUMENTS
        )


def test_embed_keeps_ready_chunks_and_skips_invalid_and_duplicate_records(embed, models, capsys):
    chunks = ["First part", "", "second. Still second"]
    Path("a.parquet").write_bytes(encode_parquet([{"id": 1, "text": chunks}]))
    Path("b.jsonl").write_text('{"id": 1, "text": "Again."}\n{"id": 2, "text": "\\ud83d"}\n')
    for _ in range(2):
        assert embed("a.parquet", "b.jsonl") == 1
        output = capsys.readouterr()
        assert "b.jsonl, line 1, repeats the id '1' of a.parquet, row 1" in output.err
        assert "b.jsonl, line 2: the text is not valid Unicode" in output.err
        assert "2 skipped" in output.out
    [expected] = models.get_embedder("modernbert-tiny", "int8").embed_documents([chunks])
    rows = read_index_rows().to_pydict()
    assert (rows["text"], rows["vector"]) == (chunks, expected.vectors.tolist())
    assert list(zip(rows["start"], rows["end"], strict=True)) == expected.spans


def test_paragraph_chunks_match_in_process_and_through_server(embed, models):
    from latechunk_cli import main

    Path("a.jsonl").write_text(JSON_LINES)
    assert embed("a.jsonl", "--chunk-size", "paragraph") == 0
    assert read_index_rows()["text"].to_pylist()[:2] == ['Café; "open", at 9.\n\n', "It costs £5."]
    server = ["--server", models.get_server("modernbert-tiny", "int8").address]
    assert main(["embed", "a.jsonl", "-o", "served", "--chunk-size", "paragraph", *server]) == 0
    assert read_index_rows("served") == read_index_rows()
