"""Metadata columns: their types, their updates, and filters on them."""

import json
import sys
from datetime import UTC, date, datetime
from decimal import Decimal
from pathlib import Path
from uuid import UUID

import duckdb
import polars
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from latechunk import Embedder, Index, LatechunkError
from latechunk.corpus.storage import index_writer
from latechunk_cli import main
from support import read_index_rows


@pytest.fixture(autouse=True)
def small_shards(monkeypatch):
    monkeypatch.setattr(index_writer, "_MAX_SHARD_DOCUMENTS", 2)
    monkeypatch.setattr(index_writer, "_APPEND_DOCUMENTS", 2)


@pytest.fixture
def search(models):
    model = models.get_embedder("modernbert-tiny", "int8")
    return lambda k=100, **where: Index("index").search(model, "kiln", k, where=where)


def write_records(path="a.jsonl", **columns):
    """Write a record for each value of `columns`. `...` omits the key."""
    with Path(path).open("w") as file:
        for number, values in enumerate(zip(*columns.values(), strict=True)):
            record = {"id": number, "text": f"Kiln {number} is hot. It cools in {number} days."}
            record |= {k: v for k, v in zip(columns, values, strict=True) if v is not ...}
            print(json.dumps(record), file=file)


def read_column(name, index="index"):
    """Return the value of each document, after checking that all its rows have it."""
    values = {}
    for row in read_index_rows(index).to_pylist():
        assert values.setdefault(row["document"], row[name]) == row[name]
    return list(values.values())


def read_format_versions():
    schemas = map(pq.read_schema, Path("index").glob("*.parquet"))
    return {json.loads(schema.metadata[b"latechunk"])["format_version"] for schema in schemas}


def list_names(hits):
    return sorted(hit.document for hit in hits)


def test_parquet_columns_keep_their_types_through_migration(embed, search, capsys):
    columns = {
        "small": pa.array([1, None, 3], pa.int16()),
        "ratio": pa.array([0.1, 0.5, None], pa.float32()),
        "price": pa.array([Decimal("1.50"), None, Decimal("2.25")], pa.decimal128(9, 2)),
        "at": pa.array([None, 1_700_000_000_123_456_000, 0], pa.timestamp("ns", "Europe/Oslo")),
        "day": pa.array([date(2024, 2, 29), None, None]),
        "tags": pa.array([[], ["a", "b"], None]),
        "owner": pa.array([{"name": "x", "level": 1}, None, None]),
        "labels": pa.array([[("k", 1)], None, []], pa.map_(pa.string(), pa.int8())),
        "key": pa.array([UUID(int=7).bytes, None, None], pa.uuid()),
        "a.b": pa.array([b"\xff", None, b""]),
    }
    tenants = pa.array(["x", "y", "x"]).dictionary_encode()
    table = pa.table({"id": [0, 1, 2], "text": ["A. B."] * 3, "Tenant": tenants, **columns})
    pq.write_table(table, "a.parquet")
    assert embed("a.parquet", "--metadata-columns", "tenant", *columns) == 0
    assert embed("index", output="copy") == 0
    for name, expected in (columns | {"tenant": tenants.dictionary_decode()}).items():
        assert read_index_rows("copy").schema.field(name).type == expected.type
        assert read_column(name, "copy") == expected.to_pylist()
    assert embed("a.parquet") == embed("index", output="copy") == 0
    assert capsys.readouterr().out.count("0 changed, 3 unchanged") == 2

    conditions = ["ratio=0.1", "price=1.5", "day=2024-02-29", f"key={UUID(int=7)}", "Small=1"]
    flags = [f"--where={condition}" for condition in conditions]
    assert main(["search", "index", "kiln", "--json", *flags]) == 0
    [hit] = json.loads(capsys.readouterr().out)
    assert (hit["metadata"]["day"], hit["metadata"]["price"]) == ("2024-02-29", "1.50")
    assert list_names(search(at=datetime(1970, 1, 1, tzinfo=UTC))) == ["2"]


def test_csv_types_are_inferred_from_whole_file(embed, monkeypatch):
    Path("a.csv").write_text(
        "id;text;year;price;zip;code;open;day;at\n"
        "0;A.; 2024;2;10115;1.50;TRUE;2024-02-29;2024-01-01T01:00:00+01:00\n"
        "1;B.;;1.50;10117;2;false;;\n"
        "2;C.;-5;;01067;n/a;;2024-03-01;2024-01-02 00:00Z\n"
    )
    expected = {
        "year": [2024, None, -5],
        "price": [2.0, 1.5, None],
        "zip": ["10115", "10117", "01067"],
        "code": ["1.50", "2", "n/a"],
        "open": [True, False, None],
        "day": [date(2024, 2, 29), None, date(2024, 3, 1)],
        "at": [datetime(2024, 1, 1, tzinfo=UTC), None, datetime(2024, 1, 2, tzinfo=UTC)],
    }
    assert embed("a.csv", "--metadata-columns", *expected) == 0
    assert {name: read_column(name) for name in expected} == expected

    Path("piped").write_text("id,text,year,zip,floor\n3,D.,1999,20095,4\n")
    with Path("piped").open() as piped:
        monkeypatch.setattr(sys, "stdin", piped)
        assert embed("-", "--format", "csv", "--metadata-columns", "floor") == 0
    assert [read_column(name)[3] for name in ("year", "zip", "floor")] == [1999, "20095", "4"]


def test_widened_json_columns_are_one_table_for_other_tools(embed, monkeypatch):
    monkeypatch.setattr(index_writer.IndexWriter, "save_if_due", index_writer.IndexWriter.save)
    write_records(
        late=[..., None, None, float("nan"), "x"],
        size=[1, 2, 3, 4, 0.5],
        code=[7, True, 8, 9, "a"],
        tags=[[], [], None, [], ["a"]],
        owner=[{"a": 1}, ..., ..., ..., {"b": "x"}],
    )
    assert embed("a.jsonl", "--metadata-columns", "late", "size", "code", "tags", "owner") == 0
    assert read_column("code") == ["7", "true", "8", "9", "a"]
    names = ["late", "size", "tags", "owner"]
    expected = {(None, 1.0): {"a": 1, "b": None}, ("x", 0.5): {"a": None, "b": "x"}}
    for table in (
        pq.read_table("index"),
        polars.read_parquet("index").to_arrow(),
        pa.table(duckdb.sql("FROM 'index/*.parquet'")),
    ):
        rows = table.select(names).to_pylist()
        assert {(r["late"], r["size"]): r["owner"] for r in rows if r["owner"]} == expected
        assert rows[-1]["tags"] == ["a"]


def test_metadata_change_updates_rows_without_embedding(embed, search, monkeypatch, capsys):
    write_records(tenant=["a", "b", "a"], year=[1, 2, 3])
    embed("a.jsonl")
    rows = read_index_rows()
    assert read_format_versions() == {2}
    monkeypatch.setattr(Embedder, "submit", None)
    assert embed("a.jsonl", "--metadata-columns", "tenant", "year") == 0
    assert read_format_versions() == {3}  # which earlier releases reject
    write_records(tenant=["a", "c", ...], year=[1, 2, 3])
    assert embed("a.jsonl") == 0
    assert "0 changed, 1 with new metadata, 2 unchanged" in capsys.readouterr().out
    assert read_column("tenant") == ["a", "c", "a"]
    assert embed("a.jsonl", "--metadata-columns", "TENANT") == 0
    assert read_column("tenant") == ["a", "c", None]
    assert read_index_rows().drop_columns(["tenant", "year"]) == rows


def test_metadata_survives_other_updates(embed):
    write_records(tenant=["a", "b", "c"])
    embed("a.jsonl", "--metadata-columns", "tenant")
    assert main(["delete", "index", "0"]) == 0
    write_records(text=["", "Edited.", ...])
    Path("b.txt").write_text("A file.")
    assert embed("a.jsonl", "--id-prefix", "a/") == embed("b.txt") == 0
    assert read_column("tenant") == ["b", "c", None]


def test_interrupted_schema_change_is_searched_and_completed(embed, search):
    write_records(code=[1, 2, 3, 4], tenant=list("abab"))
    embed("a.jsonl", "--metadata-columns", "code")
    old_shard = Path("index/part-00000002.parquet").read_bytes()
    write_records(code=["x", 2, 3, 4], tenant=list("abab"))
    embed("a.jsonl", "--metadata-columns", "tenant")
    Path("index/part-00000002.parquet").write_bytes(old_shard)
    assert list_names(search(code=["x", "3"])) == ["0", "2"]
    assert list_names(search(tenant="a")) == ["0"]
    assert embed("a.jsonl", "--metadata-columns", "tenant") == 0
    assert (read_column("code"), read_column("tenant")) == (list("x234"), list("abab"))


@pytest.mark.parametrize(
    "invalid",
    [[1], 0.5, 2**64, "\ud800", "x" * 70_000, {}, {str(key): 1 for key in range(1000)}],
    ids=lambda value: type(value).__name__,
)
def test_invalid_value_skips_only_its_record(embed, capsys, invalid):
    columns = {"code": [2**60, invalid, 3], "other": [...] * 3}
    if isinstance(invalid, dict):  # invalid even in a new column
        columns = {"code": [2**60, 2, 3], "other": [..., invalid, ...]}
    write_records(**columns)
    assert embed("a.jsonl", "--metadata-columns", *columns) == 1
    assert "skipped: the document '1' has" in capsys.readouterr().err
    assert read_column("code") == [2**60, 3]


def test_unknown_or_reserved_column_is_reported(embed, capsys):
    write_records(tenant=["a"])
    Path("a.csv").write_text("id,text\n1,A.\n")
    for path, column, message in [
        ("a.jsonl", "Start", "the index has its own column"),
        ("a.jsonl", "tennant", "tennant, because no record has a value"),
        ("a.csv", "tenant", "a.csv, line 1, has no column tenant"),
    ]:
        assert embed(path, "--metadata-columns", column) == 1
        assert message in capsys.readouterr().err
    assert read_format_versions() == {2}


def test_filtered_search_equals_filtered_ranking(embed, search):
    tenants = [None if n % 5 == 4 else "abc"[n % 3] for n in range(13)]
    write_records(
        text=["" if n in (0, 7) else ... for n in range(13)],
        tenant=tenants,
        year=[2020 + n % 2 for n in range(13)],
        tags=[[["x"], None, ["y", "x"], []][n % 4] for n in range(13)],
    )
    embed("a.jsonl", "--metadata-columns", "tenant", "year", "tags")
    ranking = search()
    for where, is_match in [
        ({"tenant": "a"}, lambda n: tenants[n] == "a"),
        ({"tenant": None}, lambda n: tenants[n] is None),
        ({"tenant": ["a", "b"], "year": 2021}, lambda n: tenants[n] in ("a", "b") and n % 2),
        ({"tags": "x"}, lambda n: n % 2 == 0),
        ({"tags": ["y", None]}, lambda n: n % 4 in (1, 2)),
    ]:
        expected = [hit for hit in ranking if is_match(int(hit.document))]
        assert search(**where) == expected
        assert search(k=1, **where) == [expected[0]]
    assert search(tenant="z") == search(tenant=[]) == []
    assert search(tenant="c")[0].metadata["tenant"] == "c"

    for where, message in [
        ({"tennant": "a"}, "columns are tenant, year, tags"),
        ({"year": "new"}, "type is int64"),
        ({"year": 2020.5}, "type is int64"),
    ]:
        with pytest.raises(LatechunkError, match=message):
            search(**where)


def test_filter_on_index_without_metadata_is_rejected(embed, capsys):
    write_records(tenant=["a"])
    embed("a.jsonl")
    assert main(["search", "index", "kiln", "--where", "tenant=a"]) == 1
    assert "cannot filter by 'tenant'" in capsys.readouterr().err
    with pytest.raises(SystemExit):
        main(["search", "index", "kiln", "--where", "tenant"])
    assert "is not COLUMN=VALUE" in capsys.readouterr().err
