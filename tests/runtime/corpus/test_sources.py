"""URLs, directory trees and file formats as sources of documents."""

import io
import os
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import fsspec
import pytest
from fsspec.spec import AbstractFileSystem

from latechunk.errors import LatechunkError
from latechunk.io.files import find_files
from latechunk.io.urls import redact_url
from latechunk_bench.performance.workloads import read_workload
from latechunk_cli import main
from support import read_index_rows


class PathEchoHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        body = f"The text of {self.path.split('&')[0].split('?token')[0]}.".encode()
        self.send_response(404 if "absent" in self.path else 200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        with suppress(ConnectionError):
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def http_host():
    with ThreadingHTTPServer(("127.0.0.1", 0), PathEchoHandler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()


def list_names(*patterns):
    return [file.name for file in find_files(patterns, [".txt"]).files]


def test_urls_that_differ_in_query_are_distinct_documents(embed, http_host, capsys):
    urls = [f"http://{http_host}/doc?id={number}" for number in (1, 2)]
    assert embed(*urls) == 0
    assert embed(f"{urls[0]}&X-Amz-Signature=abc") == 0
    assert "0 new, 0 changed, 1 unchanged" in capsys.readouterr().out
    assert sorted(set(read_index_rows()["document"].to_pylist())) == urls


@pytest.mark.parametrize(
    "template",
    [
        "http://SECRET@{}",
        "http://me:x@SECRET@{}",
        "http://{}?token=SECRET",
        "http://{}?a=b&c=SECRET",
    ],
)
def test_credentials_reach_neither_index_nor_output(embed, http_host, capsys, template):
    assert embed(template.format(f"{http_host}/a.txt")) == 0
    assert embed(template.format(f"{http_host}/absent.txt")) == 1
    assert "SECRET" not in "".join(capsys.readouterr())
    assert read_index_rows()["document"][0].as_py().startswith(f"http://{http_host}/a.txt")
    assert not any(b"SECRET" in path.read_bytes() for path in Path("index").iterdir())


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("ftp://me:pa/ss#x@host/a.txt", "ftp://host/a.txt"),
        ("https://host:8080/@team/a.txt#top", "https://host:8080/@team/a.txt"),
        ("https://host/a?sv=1&se=2&sp=r&sig=3", "https://host/a"),
        ("abfs://container@account/a.txt", "abfs://container@account/a.txt"),
        ("s3://bucket/why?.txt", "s3://bucket/why?.txt"),
        ("zip://a.txt::https://token@host/a.zip", "zip://a.txt::https://host/a.zip"),
    ],
)
def test_redact_url_removes_only_credentials(url, expected):
    assert redact_url(url) == expected


def test_redact_url_keeps_opaque_selectors_distinct():
    queries = ["token=a", "token=b", "key=a", "key=b", "a", "b"]
    assert len({redact_url(f"https://host/get?{query}") for query in queries}) == len(queries)


@pytest.mark.parametrize("pattern", ["docs", "docs/**/*.txt", "docs/*/*/*.txt"])
def test_unlistable_subdirectory_is_error(monkeypatch, pattern):
    Path("docs/a/locked").mkdir(parents=True)
    Path("docs/a/x.txt").touch()

    def scan_directory(path, original=os.scandir):  # root ignores permission bits
        if str(path).endswith("locked"):
            raise PermissionError(13, "Permission denied", path)
        return original(path)

    with monkeypatch.context() as patch:
        patch.setattr(os, "scandir", scan_directory)
        with pytest.raises(LatechunkError, match=r"Permission denied: .*docs/a/locked"):
            list_names(pattern)


@pytest.mark.parametrize("pattern", ["docs", "docs/**/*.txt"])
def test_symlinked_directories_are_followed_once(pattern):
    for name in ("docs/real/a.txt", "outside/b.txt"):
        Path(name).parent.mkdir(parents=True)
        Path(name).touch()
    for name, target in {"alias": "real", "linked": "../outside", "real/cycle": ".."}.items():
        Path("docs", name).symlink_to(target)
    assert sorted(list_names(pattern)) == ["docs/linked/b.txt", "docs/real/a.txt"]


class FakeObjectStore(AbstractFileSystem):
    """Like s3fs: a key can also be a prefix, and a cached listing of the prefix shadows it."""

    protocol = "fakestore"
    cachable = False
    keys = ("b/data", "b/data/", "b/data/x.txt", "b/data/y.txt", "b/data/y.txt/z.txt")

    def ls(self, path, detail=True):
        entries = {}
        for key in self.keys:
            if key.startswith(f"{path}/"):
                child, slash, _ = key.removeprefix(f"{path}/").partition("/")
                entry_type = "directory" if slash else "file"
                entries[child, entry_type] = {
                    "name": f"{path}/{child}",
                    "type": entry_type,
                    "size": 0,
                }
        self.dircache[path] = list(entries.values())
        return self.dircache[path]

    def invalidate_cache(self, path=None):
        self.dircache.clear()

    def _open(self, path, **_):
        return io.BytesIO(b"" if self.isdir(path) else path.encode())

    def info(self, path):
        is_file = path in self.keys and not self.dircache.get(path)
        return {"name": path, "type": "file" if is_file else "directory", "size": 0}


@pytest.mark.parametrize("root", ["b", "b/data"])
def test_object_named_like_prefix_hides_nothing(root):
    fsspec.register_implementation("fakestore", FakeObjectStore, clobber=True)
    expected = {f"fakestore://{key}": key for key in FakeObjectStore.keys if key.endswith(".txt")}
    files = find_files([f"fakestore://{root}"], [".txt"]).files
    assert {file.name: file.read_text() for file in files} == expected


def test_prune_removes_deleted_remote_file(embed):
    store = fsspec.filesystem("memory")
    store.pipe({"/pruned/a.txt": b"First.", "/pruned/b.txt": b"Second."})
    embed("memory://pruned")
    store.rm("/pruned/a.txt")
    assert embed("memory://pruned", "--prune") == 0
    assert read_index_rows()["text"].to_pylist() == ["Second."]


@pytest.mark.parametrize(
    ("name", "content", "format_name"),
    [
        ("page.XHTML", b"<p>Hello<script>x()</script>", "an HTML"),
        ("page", b"\n<!DOCTYPE html><p>Hello", "an HTML"),
        ("paper.html", b"%PDF-1.7\n\0", "a PDF"),
        ("paper.txt", b"%PDF-1.7\n", "a PDF"),
        ("sheet.xlsx", b"PK\3\4\0", "an Excel"),
        ("sheet.csv", b"PK\3\4\0", "a ZIP or Office"),
    ],
)
def test_unsupported_format_is_named(embed, capsys, name, content, format_name):
    Path(name).write_bytes(content)
    Path("a.txt").write_text("Kept.")
    assert embed("*") == 1
    is_readable = format_name in ("an HTML", "a PDF")
    advice = ": read it with --format" if is_readable else ", which is not supported"
    assert f"{name} is {format_name} file{advice}" in capsys.readouterr().err
    assert read_index_rows()["text"].to_pylist() == ["Kept."]
    if "HTML" in format_name:
        assert embed(name, "--format", "text") == 0


@pytest.mark.parametrize(
    "arguments",
    [
        ["embed", ".", "-o"],
        ["export", "model", "-o"],
        ["stand-in", "-o"],
        ["deploy", "bundle", "-o"],
        ["gpu-suite", "-o"],
        ["eval", "generate", "-o"],
        ["eval", "retrieval", "synthetic", "--cache"],
        ["bench", "--json"],
    ],
)
def test_output_url_is_rejected(arguments, capsys):
    assert main([*arguments, "s3://key:SECRET@bucket/out"]) == 1
    error = capsys.readouterr().err
    assert error.startswith("latechunk: s3:// URLs are not supported")
    assert "SECRET" not in error
    assert not list(Path().iterdir())


def test_bench_reads_same_documents_as_embed(capsys):
    contents = {"a.txt": "Plain.", "b.jsonl": '{"text": ["One. ", "Two."]}', "c.csv": "text\nRow."}
    for name, content in (contents | {"d.png": ""}).items():
        Path(name).write_text(content)
    assert read_workload([Path()]).texts == ["Plain.", "One. Two.", "Row."]
    assert "other suffixes: 1 .png" in capsys.readouterr().err
    Path("b.jsonl").write_text('{"body": "One."}')
    with pytest.raises(LatechunkError, match=r"b\.jsonl, line 1, has no column text"):
        read_workload([Path()])
