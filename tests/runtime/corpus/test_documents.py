"""HTML, PDF and DOCX files as input."""

import io
import json
import zipfile
import zlib
from pathlib import Path

import pytest

from latechunk.io.documents import extractor
from latechunk_cli import main
from record_reading import read_documents
from support import read_index_rows, read_indexed_documents, write_files

IMAGE = b"q 99 0 0 99 0 0 cm BI /W 1 /H 1 /BPC 8 /CS /G ID \x80 EI Q"


def create_pdf(*pages, page_attributes=b""):
    """Each page is a content stream, or a string with its lines. PDFium rebuilds the xref table."""
    kids = b" ".join(b"%d 0 R" % (4 + 2 * n) for n in range(len(pages)))
    objects = [
        b"<</Type/Catalog/Pages 2 0 R>>",
        b"<</Type/Pages/Kids[%s]/Count %d>>" % (kids, len(pages)),
        b"<</Type/Font/Subtype/Type1/BaseFont/Helvetica/Encoding/WinAnsiEncoding>>",
    ]
    for page in pages:
        if isinstance(page, str):
            lines = b" ".join(b"(%s) Tj T*" % line for line in page.encode("cp1252").splitlines())
            page = b"BT /F1 12 Tf 14 TL 50 750 Td %s ET" % lines
        stream = zlib.compress(page)
        objects += [
            b"<</Type/Page/Parent 2 0 R/MediaBox[0 0 612 792]/Resources<</Font<</F1 3 0 R>>>>"
            b"/Contents %d 0 R%s>>" % (len(objects) + 2, page_attributes),
            b"<</Length %d/Filter/FlateDecode>>\nstream\n%s\nendstream" % (len(stream), stream),
        ]
    body = b"".join(b"%d 0 obj\n%s\nendobj\n" % item for item in enumerate(objects, 1))
    return b"%PDF-1.4\n" + body + b"trailer\n<</Root 1 0 R>>\n%%EOF\n"


def create_docx(body, footnotes=""):
    namespace = 'xmlns:w="http://schemas.openxmlformats.org/wordprocessingml/2006/main"'
    parts = {"document": f"<w:body>{body}</w:body>", "footnotes": footnotes}
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, xml in parts.items():
            archive.writestr(f"word/{name}.xml", f"<w:{name} {namespace}>{xml}</w:{name}>")
    return stream.getvalue()


def create_paragraph(text):
    return f"<w:p><w:r><w:t>{text}</w:t></w:r></w:p>"


def read_pages(index="index"):
    return [(row["page_number"], row["text"].strip()) for row in read_index_rows(index).to_pylist()]


@pytest.mark.parametrize(
    ("html", "expected"),
    [
        ("<title>A</title><style>p{}</style><h1>B</h1><p>C<script>x()</script>", "A\n\nB\n\nC"),
        ("<p>un<b>like</b>ly,\r\n  <i>caf&eacute;</i> <!-- x -->&lt;b>", "unlikely, café <b>"),
        ("A<br>B<br> <br>C<ul><li>D<li>E</ul>", "A\nB\n\nC\n\nD\n\nE"),
        ("<table><tr><th>A<td><p>B</p><tr><td>C <td> D</table>", "A | B\n\nC | D"),
        ("<pre>if <b>x</b>:\n    y</pre>", "if x:\n    y"),
        ('<p hidden>A</p><div style="display: none"><p>B</div>C', "C"),
        ("<div>" * 2000 + "Deep", "Deep"),
    ],
    ids=range(7),
)
def test_html_is_read_as_visible_text(html, expected):
    assert read_documents("a.HTML", html) == ({"a.HTML": expected}, [])


def test_html_encoding_is_declared_or_given():
    for content, options in [
        ("<meta charset=windows-1252>Café".encode("cp1252"), {}),
        (b'<meta http-equiv=Content-Type content="text/html; charset=ISO-8859-1">Caf\xe9', {}),
        ("<meta charset=utf-8>Café".encode("utf-16"), {}),
        ("<meta charset=utf-16>Café".encode(), {"encoding": "cp1252"}),
        (b"Caf\xe9", {"encoding": "cp1252"}),
    ]:
        assert read_documents("a.html", content, **options) == ({"a.html": "Café"}, [])
    assert "line 2 is not utf-8 text" in read_documents("a.html", b"\nCaf\xe9")[1][0]


def test_docx_has_tables_notes_and_accepted_changes():
    cells = "".join(f"<w:tc>{create_paragraph(text)}</w:tc>" for text in ("Rent", "900"))
    body = (
        "<w:p><w:r><w:t>Fri</w:t></w:r><w:del><w:r><w:delText>ed</w:delText></w:r></w:del>"
        '<w:ins><w:r><w:t>day &lt;b></w:t><w:footnoteReference w:id="2"/></w:r></w:ins></w:p>'
        f"<w:tbl><w:tr>{cells}</w:tr></w:tbl>"
    )
    content = create_docx(body, f'<w:footnote w:id="2">{create_paragraph("Note.")}</w:footnote>')
    assert read_documents("a.docx", content) == (
        {"a.docx": "Friday <b>[1]\n\nRent | 900\n\nNote."},
        [],
    )


@pytest.mark.parametrize("rotation", [0, 90, 180, 270])
@pytest.mark.parametrize("matrix", [b"1 0 0 1", b"0 1 -1 0", b"-1 0 0 -1", b"0 -1 1 0"])
def test_pdf_lines_keep_their_order_in_any_orientation(rotation, matrix):
    lines = b"(The caf\xe9 is ex-) Tj T* (pensive and) Tj T* (small.) Tj"
    page = b"BT /F1 12 Tf 14 TL %s 300 400 Tm %s ET" % (matrix, lines)
    content = create_pdf(page, page_attributes=b"/Rotate %d" % rotation)
    expected = {"a": "The café is expensive and\nsmall."}
    assert read_documents("a", content, format="pdf") == (expected, [])


def test_pdf_page_numbers_survive_updates_and_migration(embed, capsys):
    Path("a.pdf").write_bytes(create_pdf("", "Kilns are hot. They cool", IMAGE, "Bees fly."))
    Path("b.pdf").write_bytes(create_pdf("One.", "Two."))
    write_files({"c.jsonl": '{"text": "A row.\\f Next.", "page_number": "iv"}'})
    assert embed(".") == 0
    assert "a.pdf has images but no text on the pages [3]" in capsys.readouterr().err
    expected = [(2, "Kilns are hot."), (2, "They cool"), (4, "Bees fly."), (1, "One."), (2, "Two.")]
    assert read_pages() == [*expected, (None, "A row."), (None, "Next.")]
    assert main(["delete", "index", "c.jsonl:1"]) == embed("a.pdf", "b.pdf") == 0
    assert "0 changed, 2 unchanged" in capsys.readouterr().out
    assert read_pages() == expected

    assert embed("index", "--chunk-size", "paragraph", output="copy") == 0
    assert read_pages("copy") == [(2, "Kilns are hot. They cool"), *expected[2:]]
    capsys.readouterr()
    assert main(["search", "index", "kiln", "--json"]) == 0
    for hit in json.loads(capsys.readouterr().out):
        assert (hit["best"]["page_number"], hit["best"]["text"].strip()) in expected
        assert hit["metadata"] == {}
    Path("b.pdf").write_text("Plain.")
    assert embed("b.pdf", "--format", "text") == 0
    assert read_pages()[-1] == (None, "Plain.")


def test_unreadable_documents_are_reported_and_keep_their_rows(embed, capsys):
    Path("docs").mkdir()
    Path("docs/scan.pdf").write_bytes(create_pdf("Old."))
    embed("docs")
    cases = {
        "scan.pdf": (create_pdf(IMAGE), "PDF: it has no text. If it is a scan"),
        "cut.pdf": (b"%PDF-1.4\n1 0 obj", "PDF: Failed to load document"),
        "empty.docx": (b"", "DOCX: File is not a zip file"),
        "bomb.docx": (create_docx(" " * 2**26), "DOCX: its decompressed XML exceeds"),
        "app.html": (b"<script>render()</script>", "HTML: it has no text"),
    }
    for name, (content, _) in cases.items():
        Path("docs", name).write_bytes(content)
    write_files({"docs/ok.html": "<p>Read.", "docs/~$lock.docx": "owner"})
    assert embed("docs", "--prune") == 1
    output = capsys.readouterr()
    assert "5 skipped" in output.out
    for name, (_, cause) in cases.items():
        assert f"could not read docs/{name} as {cause}" in output.err
    assert read_indexed_documents() == {"docs/ok.html": "Read.", "docs/scan.pdf": "Old."}


@pytest.mark.parametrize(
    ("limit", "value", "cause"),
    [
        ("_MAX_CPU_SECONDS", 0.5, "of CPU time"),
        ("_MAX_MEMORY_BYTES", 2**29, "536,870,912 bytes of memory"),
        ("_MAX_FILE_BYTES", 1000, "limit of 1,000 bytes"),
    ],
)
def test_document_over_limit_fails_alone(monkeypatch, request, limit, value, cause):
    monkeypatch.setattr(extractor, limit, value)
    monkeypatch.setattr(extractor, "_WORKER", extractor._WorkerProcess())
    request.addfinalizer(extractor._WORKER.stop_process)
    documents, [error] = read_documents("a.html", "<p>a" * 5_000_000)
    assert not documents
    assert cause in error
    assert read_documents("a.html", "Next.") == ({"a.html": "Next."}, [])


def test_directory_job_skips_documents_without_extra(embed, monkeypatch, capsys):
    write_files({"docs/a.txt": "A.", "docs/b.html": "B."})
    embed("docs")
    monkeypatch.setattr(extractor, "_LIBRARIES", ["absent_library"])
    assert embed("docs", "--prune") == 0
    assert "other suffixes: 1 .html." in capsys.readouterr().out
    assert embed("docs/b.html") == 1
    assert "pip install '.[documents]'" in capsys.readouterr().err
    assert read_indexed_documents() == {"docs/a.txt": "A.", "docs/b.html": "B."}
