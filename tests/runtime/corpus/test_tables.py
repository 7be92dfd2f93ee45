"""CSV, TSV and JSON files as people save them, and seeded fuzzing of their readers."""

import csv
import io
import json
import tracemalloc
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from latechunk.corpus.readers import csv_reader, json_reader
from latechunk.corpus.readers.csv_lines import LineBuffer
from latechunk.corpus.readers.records import MAX_ID_CHARACTERS
from latechunk.corpus.readers.table_rows import MAX_RECORD_VALUES
from record_reading import read_documents

EXPECTED = {"1": "The gate sticks.", "2": "Oil it."}
RECORDS = [{"id": int(name), "text": text} for name, text in EXPECTED.items()]


def encode_parquet(columns):
    stream = io.BytesIO()
    pq.write_table(pa.table(columns), stream)
    return stream.getvalue()


VARIANTS = {
    "comma-in-header.tsv": "id\ttext\tBy (last, first)\n1\tThe gate sticks.\tA, B\n2\tOil it.\t\n",
    "comma-in-header.csv": "Cost, net;id;text\n1,5;1;The gate sticks.\n2,5;2;Oil it.\n",
    "line-break-in-header.csv": '"Cost\n(net)",id,text\n5,1,The gate sticks.\n6,2,Oil it.\n',
    "trailing-in-rows.csv": "id,text\n1,The gate sticks.,\n2,Oil it.,,\n",
    "trailing-in-header.csv": "id,text,,\n1,The gate sticks.\n2,Oil it.,\n",
    "title.csv": "Repairs, spring;\n;\nid;text\n1;The gate sticks.\n2;Oil it.\n",
    "title-is-text.csv": "Text\n\nid,text\n1,The gate sticks.\n2,Oil it.\n",
    "title-with-quote.csv": '"Repairs\nid,text\n1,The gate sticks.\n2,Oil it.\n',
    "metadata.csv": "Exported,Monday\nRows,2\n\nid,text\n1,The gate sticks.\n2,Oil it.\n",
    "hint.csv": "\ufeffsep=^\r\nid^text\r\n1^The gate sticks.\r\n2^Oil it.\r\n",
    "quoted-hint.csv": '"sep=;"\nid;text\n1;The gate sticks.\n2;Oil it.\n',
    "concatenated.csv": "id,text\n1,The gate sticks.\nid,text\n2,Oil it.\n",
    "padded-quotes.csv": 'id,text\n1, "The gate sticks." \n"2" ,"Oil it."\n',
    "all-quoted.tsv": '"id"\t"text"\n"1"\t"The gate sticks."\n"2"\t"Oil it."\n',
    "float-ids.csv": "id,text\n1.0,The gate sticks.\n2.00,Oil it.\n",
    "decimal-ids.parquet": encode_parquet(
        {"id": [Decimal("1.00"), Decimal(2)], "text": list(EXPECTED.values())}
    ),
    "array.json": json.dumps(RECORDS),
    "indented.json": "\n" + json.dumps(RECORDS, indent=2),
    "array.jsonl": "[\n" + ",\n".join(map(json.dumps, RECORDS)) + "\n]\n",
    "objects.json": "\n".join(json.dumps(record, indent=2) for record in RECORDS),
    "utf-16.json": json.dumps(RECORDS, indent=4).encode("utf-16"),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_table_variant_gives_clean_documents(name):
    assert read_documents(name, VARIANTS[name]) == (EXPECTED, [])


@pytest.mark.parametrize(("name", "delimiter"), [("a.tsv", "\t"), ("a.csv", ",")])
@pytest.mark.parametrize(
    "texts",
    [
        ['"Wear" means loss by use.', "Oil it."],
        ['"Never closed', "Oil it.", "Last."],
        ["Oil it.", '"Never closed'],
        ['"One', '"Two', 'A 3" nail', "Last."],
    ],
)
def test_stray_quote_marks_are_text(name, delimiter, texts):
    expected = {str(number): text for number, text in enumerate(texts)}
    content = "".join(f"{delimiter.join(row)}\n" for row in [("id", "text"), *expected.items()])
    assert read_documents(name, content) == (expected, [])


def test_tsv_quoting_follows_other_rows():
    content = 'id\ttext\n1\t"Yes"\n2\t{}\n'
    assert read_documents("a.tsv", content.format('A 3" nail'))[0]["1"] == '"Yes"'
    assert read_documents("a.tsv", content.format('"A 3"" nail"'))[0] == {
        "1": "Yes",
        "2": 'A 3" nail',
    }


@pytest.mark.parametrize(("name", "delimiter"), [("a.tsv", "\t"), ("a.csv", ",")])
def test_ambiguous_quoting_names_option_that_resolves_it(name, delimiter):
    content = 'id|text\n1|"Mind the step\n2|Oil it.\n3|It is 3"\n4|Last.\n'.replace("|", delimiter)
    documents, [error] = read_documents(name, content)
    assert documents == {"4": "Last."}
    assert error.startswith(f"{name}, lines 2 to 4, may be one row")
    assert "--quoting standard for one row, or --quoting none" in error
    expected = {"1": '"Mind the step', "2": "Oil it.", "3": 'It is 3"', "4": "Last."}
    assert read_documents(name, content, quoting="none") == (expected, [])
    assert list(read_documents(name, content, quoting="standard")[0]) == ["1", "4"]


@pytest.mark.parametrize("delimiter", ",;|")
@pytest.mark.parametrize(
    "content",
    [
        'id,text\nalpha,"Mind the step\nbeta,Oil it.\ngamma,It is 3"\n',
        'id,text\nParis,"Mind the step\n\nNew York,It is 3"\n',
        'id, text\nalpha, "Mind the step\nbeta, Oil it.\ngamma, It is 3"\n',
        'text,id\n"Mind the step,alpha\nOil it.,beta\nIt is 3",gamma\n',
        'text,author\n"Mind the step,Jo\nOil it.,Al\nIt is 3",Ed\n',
        'id,text,note\nalpha,"Mind the step,\nbeta,Oil it.,\ngamma,It is 3",\n',
        'id,text\nalpha,"Mind the step, please\nbeta,Oil it, now.\ngamma,It is 3"\n',
        'id,text\nalpha,"\n\nbeta,"\n',
        'id,text\nalpha,"Mind the step\nbeta,(none)\ngamma,(It is 3)"\n',
        'id,text\nalpha,"Mind the step\nmalformed\ngamma,It is 3"\n',
    ],
)
def test_rows_between_stray_quotes_are_reported_with_any_ids(content, delimiter):
    content = content.replace(",", delimiter)
    documents, [error] = read_documents("a.csv", content)
    assert not documents
    assert error.startswith("a.csv, lines 2 to 4, may be one row")
    assert "--quoting" in error
    documents, errors = read_documents("a.csv", content, quoting="none")
    assert len(documents) + len(errors) == len(list(filter(None, content.splitlines()))) - 1
    assert len(read_documents("a.csv", content, quoting="standard")[0]) == 1


def test_stray_quote_in_header_hides_no_rows():
    content = 'id,text,"size\na,Oil it.,2\nb,Nail it.,3"\n'
    documents, [error] = read_documents("a.csv", content)
    assert not documents
    assert error.startswith("a.csv, line 1, up to line 3, may be one row")
    assert read_documents("a.csv", content, quoting="none")[0] == {"a": "Oil it.", "b": "Nail it."}


@pytest.mark.parametrize("columns", ["id text", "text id", "id text label", "text label"])
@pytest.mark.parametrize("document_id", ["1", "alpha"])
def test_quoted_prose_with_commas_is_not_ambiguous(columns, document_id):
    texts = [
        "Dear Jo\nThanks, Al",
        "Dear Jo,\nThanks",
        "Dear Jo,\n\nWell, it sticks.\nRegards,\nAl",
        "First, oil it.\nSecond, wait.\nThird, open it.",
        "It cost $1,200\nWe paid 1,000 of it.",
        'He said, "Oil it", twice.\nShe said, "No", once.',
        "Call it so:\nopen(gate,key)\nThen wait.",
        "open(gate,key)\nMoves it to [x,y].",
        "Oil it.\nBest regards,",
    ]
    for text in texts:
        stream = io.StringIO()
        writer = csv.DictWriter(stream, columns.split(), extrasaction="ignore")
        writer.writeheader()
        writer.writerow({"id": document_id, "text": text, "label": "note"})
        documents, errors = read_documents("a.csv", stream.getvalue())
        assert (list(documents.values()), errors) == ([text], [])


@pytest.mark.parametrize(
    ("content", "options", "expected"),
    [
        ("Format,text\nid,text\n1,Oil it.\n", {"skip_lines": 1}, {"1": "Oil it."}),
        ("key,body\n1,text\n", {"text_column": "body"}, {"a.csv:1": "text"}),
        ("Repairs\ntext\nOil it.\n", {"skip_lines": 1}, {"a.csv:1": "Oil it."}),
    ],
)
def test_ambiguous_header_names_option_that_resolves_it(content, options, expected):
    documents, [error] = read_documents("a.csv", content)
    assert not documents
    assert error.startswith("a.csv, line 1, may be the header, and so may line 2")
    assert f"--{next(iter(options)).replace('_', '-')}" in error
    assert read_documents("a.csv", content, **options) == (expected, [])


def test_missing_column_error_lists_header_below_title():
    [error] = read_documents("a.csv", "Repairs\n\nkey,body\n1,Oil it.\n")[1]
    assert error.startswith("a.csv, line 3, has no column text, but ['key', 'body']")


def test_single_column_keeps_its_commas():
    expected = {"a.csv:1": "Oil it, now.", "a.csv:2": "Two\nlines"}
    assert read_documents("a.csv", 'text\nOil it, now.\n"Two\nlines"\n') == (expected, [])


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", '{"id": null, "text": "Oil it."}'),
        ("a.jsonl", '{"id": NaN, "text": "Oil it."}'),
        ("a.csv", "id,text\n,Oil it."),
        ("a.parquet", encode_parquet({"id": [None], "text": ["Oil it."]})),
    ],
    ids=range(4),
)
def test_null_id_counts_as_absent(name, content):
    assert read_documents(name, content) == ({f"{name}:1": "Oil it."}, [])


def test_csv_ids_that_are_not_whole_floats_keep_their_spelling():
    names = ["007", "1.10", "1.1", "01.0", "1e3"]
    assert (
        list(read_documents("a.csv", "id,text\n" + "".join(f"{n},x\n" for n in names))[0]) == names
    )


@pytest.mark.parametrize(
    ("content", "names", "message"),
    [
        ('[{"id": 1, "text": "a"},\n5,\n{"id": 2, "text": "b"}]', ["1", "2"], "line 2, is not a"),
        ('[{"id": 1, "text": "a"},\n', ["1"], "line 2, ends inside a JSON array"),
        ('{"data": [{"text": "a"}]}', [], "line 1, has its records nested in the field 'data'"),
    ],
)
def test_json_error_names_line_and_cause(content, names, message):
    documents, [error] = read_documents("a.json", content)
    assert list(documents) == names
    assert error.startswith(f"a.json, {message}")


def test_id_length_limit_is_exact():
    rows = "".join(f"{'x' * (MAX_ID_CHARACTERS + extra)},a\n" for extra in (0, 1))
    documents, [error] = read_documents("a.csv", "id,text\n" + rows)
    assert list(map(len, documents)) == [MAX_ID_CHARACTERS]
    assert error == "a.csv, line 3, has 4,097 characters in its id, and the limit is 4,096"


@pytest.mark.parametrize(
    ("name", "template", "unit"),
    [("a.jsonl", '{"text": "a", "unused": [%s[]]}', "[],"), ("a.csv", "id,text\n1,a%s", ",ab")],
)
def test_value_limit_is_checked_before_parsing(name, template, unit, monkeypatch):
    for module in (json_reader, csv_reader):
        monkeypatch.setattr(module, "MAX_RECORD_VALUES", 1000)
    content = (template % (unit * MAX_RECORD_VALUES)).encode()
    tracemalloc.start()
    documents, [error] = read_documents(name, content)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert not documents
    assert "has more than 1,000" in error
    assert peak_bytes < 5 * len(content)


def test_commas_in_json_text_are_not_values(monkeypatch):
    monkeypatch.setattr(json_reader, "MAX_RECORD_VALUES", 10)
    text = 'a, "[b]", {c}' * 50
    for value in ({"id": 1, "text": text}, [{"id": 1, "text": text}]):
        assert read_documents("a.json", json.dumps(value)) == ({"1": text}, [])


def count_line_reads(monkeypatch):
    read_counts = [0]

    def read_line(self, original=LineBuffer.__next__):
        read_counts[0] += 1
        return original(self)

    monkeypatch.setattr(LineBuffer, "__next__", read_line)
    return read_counts


def test_unclosed_quotes_are_scanned_in_linear_time(monkeypatch):
    read_counts = count_line_reads(monkeypatch)
    documents, _ = read_documents("a.csv", "id,text\n" + "".join(f'{n}","b\n' for n in range(2000)))
    assert len(documents) == 2000
    assert read_counts[0] < 3 * 2000


TEXTS = st.lists(
    st.text("ab é,;|\t\"'\\\n[]{}", max_size=12).map(lambda text: f"x{text}"),
    min_size=1,
    max_size=6,
)


@given(TEXTS, st.sampled_from(",;|\t"), st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]))
def test_written_csv_round_trips_or_is_reported(texts, delimiter, quoting):
    expected = {str(number): text for number, text in enumerate(texts)}
    stream = io.StringIO()
    csv.writer(stream, delimiter=delimiter, quoting=quoting).writerows(
        [("id", "text"), *expected.items()]
    )
    assert read_documents("a.csv", stream.getvalue(), quoting="standard") == (expected, [])
    documents, errors = read_documents("a.csv", stream.getvalue())
    assert documents.items() <= expected.items()
    assert len(documents) + len(errors) == len(expected)
    assert all("--quoting" in error for error in errors)


@given(st.lists(st.text('ab "', min_size=1, max_size=5).filter(lambda t: t[0] != " "), max_size=6))
def test_unquoted_csv_never_loses_row_silently(texts):
    expected = dict(zip(["New York", "ash", "b-2", "elm", "7", "fir"], texts, strict=False))
    content = "id,text\n" + "".join(f"{name},{text}\n" for name, text in expected.items())
    documents, errors = read_documents("a.csv", content)
    assert errors or documents.keys() == expected.keys()
    assert all("--quoting" in error for error in errors)


@given(st.lists(st.text('ab,"', min_size=1, max_size=5), min_size=1, max_size=6))
def test_unquoted_tsv_never_loses_row_silently(texts):
    expected = {str(number): text for number, text in enumerate(texts)}
    content = "id\ttext\n" + "".join(f"{name}\t{text}\n" for name, text in expected.items())
    assert read_documents("a.tsv", content, quoting="none") == (expected, [])
    documents, errors = read_documents("a.tsv", content)
    assert errors or documents.keys() == expected.keys()
    assert all("--quoting" in error for error in errors)


@given(TEXTS, st.sampled_from([None, 0, 2]), st.integers(1, 20))
def test_json_array_round_trips_at_any_block_size(texts, indent, block_size):
    expected = {str(number): text for number, text in enumerate(texts)}
    records = [{"id": name, "text": text, "x": [{text: []}]} for name, text in expected.items()]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_reader, "_BLOCK_CHARACTERS", block_size)
        assert read_documents("a.json", json.dumps(records, indent=indent)) == (expected, [])


FRAGMENTS = [bytes([byte]) for byte in b'"\\,;\t\n\r []{}:\0\xff'] + [b"id", b"text", b"sep="]
EDITS = st.tuples(st.integers(0, 2000), st.integers(0, 3), st.sampled_from([b"", *FRAGMENTS]))


@settings(max_examples=400)
@given(st.sampled_from(list(VARIANTS)), st.lists(EDITS, min_size=1, max_size=8))
def test_corrupted_table_gives_documents_or_named_errors_in_bounded_work(name, edits):
    content = VARIANTS[name]
    content = bytearray(content if isinstance(content, bytes) else content.encode())
    for position, length, fragment in edits:
        start = position % (len(content) + 1)
        content[start : start + length] = fragment
    with pytest.MonkeyPatch.context() as patch:
        read_counts = count_line_reads(patch)
        tracemalloc.start()
        documents, errors = read_documents(name, bytes(content))
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak_bytes < 2**23
    assert read_counts[0] < 1000
    assert all(isinstance(text, str | list) for text in documents.values())
    # An exception from a text reader's own code would be reported as "could not read".
    assert name.endswith(".parquet") or all(e.startswith(f"{name}, line") for e in errors)
