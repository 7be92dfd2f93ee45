"""Crash consistency, resuming and locking of an index."""

import itertools
import multiprocessing
import random
import resource
import shutil
import signal
import sqlite3
import subprocess
import sys
import time
from pathlib import Path

import duckdb
import pyarrow.parquet as pq
import pytest

from latechunk import Index, LatechunkError
from latechunk.corpus.storage import index_writer, shard_writer
from latechunk.corpus.storage.shard import list_shard_paths
from latechunk.embedder import embedder
from latechunk_cli import main
from support import TEXTS, read_index_rows, wait_until, write_corpus


def assert_each_chunk_appears_once(index="index"):
    """Check the index through both DuckDB and pyarrow."""
    if list_shard_paths(Path(index)):
        query = f"SELECT document, chunk FROM '{index}/*.parquet' ORDER BY ALL"
        rows = read_index_rows(index).select(["document", "chunk"]).to_pylist()
        chunks = [tuple(row.values()) for row in rows]
        assert duckdb.sql(query).fetchall() == chunks == sorted(set(chunks))


def count_rows(path):
    with path.open("rb") as file:
        return pq.read_metadata(file).num_rows


@pytest.fixture
def start_job(build_embed_arguments):
    """Starts a job from a fork server that has preloaded its imports."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        [
            "latechunk.corpus.job",
            "latechunk.embedder.embedder",
            "latechunk.engines.onnx_runtime",
            "pandas",
        ]
    )

    def start_process(*arguments):
        process = context.Process(target=main, args=[build_embed_arguments(*arguments)])
        process.start()
        return process

    return start_process


def test_job_resumes_to_same_index_after_random_sigkills(embed, start_job):
    generator, kill_count = random.Random(0), 0
    for edition in (0, 1):
        write_corpus("a.jsonl", 1500, edition)
        assert embed("a.jsonl", output="clean") == 0
        for _ in range(10):
            job = start_job("a.jsonl")
            time.sleep(generator.uniform(0.1, 0.7))
            job.kill()
            job.join()
            kill_count += job.exitcode == -signal.SIGKILL
            assert_each_chunk_appears_once()
        assert embed("a.jsonl") == 0
        assert read_index_rows() == read_index_rows("clean")
    assert kill_count >= 5
    assert sorted(path.name for path in Path().iterdir()) == ["a.jsonl", "clean", "index"]


def test_index_is_consistent_between_file_operations(embed, models, monkeypatch):
    monkeypatch.setattr(index_writer, "_MAX_SHARD_DOCUMENTS", 2)
    write_corpus("a.jsonl", 7)
    embed("a.jsonl")
    before, snapshots = read_index_rows(), []
    write_corpus("a.jsonl", 9, edition=1)

    def snapshot_before(operation):
        def run_operation(*arguments, **options):
            snapshots.append(shutil.copytree("index", f"state-{len(snapshots)}"))
            return operation(*arguments, **options)

        return run_operation

    with monkeypatch.context() as patch:
        patch.setattr(index_writer.IndexWriter, "save_if_due", index_writer.IndexWriter.save)
        for name in ("rename", "unlink"):
            patch.setattr(Path, name, snapshot_before(getattr(Path, name)))
        embed("a.jsonl")
    assert embed("a.jsonl", output="clean") == 0
    after, model = read_index_rows("clean"), models.get_embedder("modernbert-tiny", "int8")

    def get_texts(rows, name):
        return [row["text"] for row in rows.to_pylist() if row["document"] == name]

    assert len(snapshots) == 5  # three changed documents and two new ones
    for snapshot in [*snapshots, "index"]:
        assert_each_chunk_appears_once(snapshot)
        hits = Index(snapshot).search(model, "map", k=99, supporting=99)
        assert len({hit.document for hit in hits}) == len(hits) >= 6
        for hit in hits:
            actual = [p.text for p in sorted([hit.best, *hit.supporting], key=lambda p: p.chunk)]
            assert actual in (get_texts(before, hit.document), get_texts(after, hit.document))
        assert embed("a.jsonl", output=snapshot) == 0
        assert read_index_rows(snapshot) == after


@pytest.mark.parametrize("format_name", ["jsonl", "csv"])
def test_records_from_open_pipe_are_saved_and_sigterm_exits(build_embed_arguments, format_name):
    template = '{{"id": {0}, "text": "Note."}}\n' if format_name == "jsonl" else "{0}\tNote.\n"
    content = "id\ttext\n" * (format_name == "csv") + "".join(map(template.format, range(100)))
    arguments = [
        sys.executable,
        "-m",
        "latechunk",
        *build_embed_arguments("-", "--format", format_name),
    ]
    with subprocess.Popen(arguments, stdin=subprocess.PIPE, stderr=subprocess.PIPE) as job:
        job.stdin.write(content.encode())
        job.stdin.flush()
        wait_until(lambda: sum(map(count_rows, list_shard_paths(Path("index")))) == 100)
        job.terminate()
        assert (job.wait(60), job.stderr.read()) == (130, b"latechunk: interrupted\n")


@pytest.mark.parametrize("method", ["save_if_due", "_create_batch"])
def test_interrupt_saves_finished_documents(embed, monkeypatch, method):
    write_corpus("a.jsonl", 9)
    original, call_numbers = getattr(index_writer.IndexWriter, method), itertools.count(1)

    def interrupt_fifth_call(*arguments):
        if next(call_numbers) == 5:
            raise KeyboardInterrupt
        return original(*arguments)

    monkeypatch.setattr(index_writer.IndexWriter, method, interrupt_fifth_call)
    assert embed("a.jsonl") == 130
    assert len(set(read_index_rows()["document"].to_pylist())) == 4 + (method == "save_if_due")


def test_job_spills_beside_index_and_not_into_tmpdir(embed, monkeypatch):
    database_paths = []

    def connect(database, original=sqlite3.connect, **options):
        connection = original(database, **options)
        database_paths.append(connection.execute("PRAGMA database_list").fetchone()[2])
        return connection

    monkeypatch.setattr(sqlite3, "connect", connect)
    write_corpus("a.jsonl", 3)
    assert embed("a.jsonl") == 0
    assert database_paths == [str(Path(".index.partial/catalog").resolve())]


def test_second_run_embeds_only_new_and_changed_documents(embed, capsys):
    write_corpus("a.jsonl", 9)
    embed("a.jsonl")
    write_corpus("a.jsonl", 11, edition=1)
    for expected in ("Embedded 5 documents", "Embedded 0 documents"):
        capsys.readouterr()
        assert embed("a.jsonl") == 0
        assert expected in capsys.readouterr().out
    assert len(list_shard_paths(Path("index"))) == 1


def test_full_disk_keeps_saved_documents(embed, capsys):
    write_corpus("a.jsonl", 3)
    embed("a.jsonl")
    saved = read_index_rows()
    write_corpus("a.jsonl", 100)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
    try:
        assert embed("a.jsonl") == 1
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "could not write index: [Errno 27]" in capsys.readouterr().err
    assert all(row in read_index_rows().to_pylist() for row in saved.to_pylist())
    assert embed("a.jsonl") == embed("a.jsonl", output="clean") == 0
    assert read_index_rows() == read_index_rows("clean")


def test_concurrent_job_is_rejected(embed, start_job, capsys):
    write_corpus("a.jsonl", 20_000)
    first = start_job("a.jsonl")
    wait_until(lambda: list_shard_paths(Path("index")))
    assert embed("a.jsonl") == 1
    first.kill()
    assert "another process is writing index" in capsys.readouterr().err


@pytest.mark.usefixtures("short_sections")
def test_long_document_streams_to_disk_and_fails_atomically(embed, models, monkeypatch, capsys):
    monkeypatch.setattr(shard_writer, "GROUP_BYTES", 10_000)
    text, window_arguments = TEXTS["english"], ["--window", "32"]
    for name, content in {"a.txt": "Before.", "b.txt": text, "c.txt": "After."}.items():
        Path(name).write_text(content)
    assert embed("*.txt", *window_arguments) == 0
    [expected] = models.get_embedder("modernbert-tiny", "int8").embed_documents([text], window=32)
    all_rows, rows = read_index_rows(), read_index_rows()[1:-1].to_pydict()
    assert rows["vector"] == expected.vectors.tolist()
    assert rows["chunk"] == list(range(len(expected.spans)))
    assert rows["text"] == [text[a:b] for a, b in zip(rows["start"], rows["end"], strict=True)]

    def tokenize_or_fail(sections, *arguments, original=embedder.tokenize_sections):
        pairs = zip(sections, original(sections, *arguments), strict=True)
        return [LatechunkError("a fault") if "Poison" in s.texts[0] else p for s, p in pairs]

    monkeypatch.setattr(embedder, "tokenize_sections", tokenize_or_fail)
    Path("b.txt").write_text(f"{text}Poison.{text}")
    assert embed("*.txt", *window_arguments) == 1
    assert "b.txt: a fault" in capsys.readouterr().err
    assert read_index_rows() == all_rows
