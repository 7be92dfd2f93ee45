"""`latechunk eval` end to end, on stand-ins."""

import json
from pathlib import Path

import numpy as np
import pytest

from latechunk import Embedder
from latechunk_bench.evaluation.loaders import load_dataset
from latechunk_cli import main


@pytest.fixture
def eval_command(models, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    main(["eval", "generate", "-o", "set.jsonl", "--families", "1", "--padding", "1"])
    bundle = str(models.get_bundle("modernbert-tiny", "int8"))

    def run_eval(*arguments, expected_status=0):
        model = [] if "--server" in arguments else ["--model", bundle]
        assert main(["eval", *arguments, *model, "--json", "out.json"]) == expected_status
        return json.loads(Path("out.json").read_bytes())

    return run_eval


@pytest.fixture
def sections(monkeypatch):
    """The sections submitted to every `Embedder` in this process."""
    submitted, submit = [], Embedder.submit

    def record_and_submit(self, sections, params):
        submitted.extend(
            (tuple(section.texts), section.is_raw_text, params) for section in sections
        )
        return submit(self, sections, params)

    monkeypatch.setattr(Embedder, "submit", record_and_submit)
    return submitted


def test_eval_embeds_each_input_once_across_sweeps(eval_command, models, sections):
    sweeps = ["--sweep-storage", "--sweep-chunk-size", "sentence", "32", "--sweep-window", "256"]
    arguments = ["retrieval", "set.jsonl", *sweeps, "--cache", "vectors.db"]
    report = eval_command(*arguments, "--html", "out.html")
    assert len(sections) == len(set(sections))
    sections.clear()
    assert (eval_command(*arguments), sections) == (report, [])
    assert Path("out.html").read_text().count("<img") == 4

    contextual, independent, whole, blended, bm25 = report["runs"][:5]
    assert (whole["chunks"], independent["chunks"]) == (4, contextual["chunks"])
    assert set(whole["means"]) == {"Document@1", "Document@10", "Document nDCG@10"}
    assert independent["means"]["Among decoys"] == pytest.approx(0.25, abs=0.1)
    assert bm25["means"]["Among decoys"] == pytest.approx(0.25, abs=0.05)
    assert blended["by_query"] not in (contextual["by_query"], independent["by_query"])
    assert bm25["means"]["Answer@10"] > 0.5

    dataset, model = load_dataset("set.jsonl"), models.get_embedder("modernbert-tiny", "int8")
    queries = model.embed_queries([query.query for query in dataset.queries])
    gold = [dataset.document_indices[query.gold[0].document] for query in dataset.queries]
    for run in (run for run in report["runs"] if run["sweep"] == "storage"):
        stored = [
            document.vectors
            for document in model.embed_documents(dataset.contents, dtype=run["dtype"])
        ]
        if run["dtype"] == "binary":
            stored = [np.unpackbits(vectors, axis=1) * 2.0 - 1 for vectors in stored]
        max_scores = [
            (queries @ vectors.T / np.linalg.norm(vectors, axis=1)).max(axis=1)
            for vectors in stored
        ]
        assert run["by_query"]["Document@1"] == (np.argmax(max_scores, axis=0) == gold).tolist()


def test_context_free_conditions_use_long_window(eval_command, sections):
    eval_command("retrieval", "set.jsonl", "--conditions", "independent", "whole")
    windows = {
        (is_raw_text, params.window)
        for _, is_raw_text, params in sections
        if params.task == "documents"
    }
    assert windows == {(True, 128), (False, 8192)}


def test_max_drop_passes_same_model_and_fails_worse_model(eval_command, models, capsys):
    address = models.get_server("modernbert-tiny", "int8").address
    arguments = ["retrieval", "set.jsonl", "--conditions", "contextual", "--max-drop", "0.01"]
    differences = eval_command(*arguments, "--baseline-server", address)["differences"]
    assert {(difference["low"], difference["high"]) for difference in differences} == {(0, 0)}
    eval_command(
        *arguments,
        "--server",
        address,
        "--baseline",
        str(models.get_bundle("bert-tiny", "float")),
        expected_status=1,
    )
    assert "Chunk nDCG@10 may be down by" in capsys.readouterr().err


@pytest.mark.parametrize("option", ["dtype=binary", "window=32", "chunk-size=16"])
def test_baseline_uses_separate_vector_options(eval_command, models, option):
    baseline = str(models.get_bundle("modernbert-tiny", "int8"))
    arguments = ["retrieval", "set.jsonl", "--conditions", "contextual", "--cache", "vectors.db"]
    [default_run] = eval_command(*arguments)["runs"]
    arguments += [f"--{option}", "--baseline", baseline]
    differences = eval_command(*arguments)["differences"]
    assert any(difference["model"] != difference["baseline"] for difference in differences)
    assert {d["metric"]: d["baseline"] for d in differences} == pytest.approx(default_run["means"])
    differences = eval_command(*arguments, f"--baseline-{option}")["differences"]
    assert {(difference["low"], difference["high"]) for difference in differences} == {(0, 0)}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--baseline-dimensions", "64"], "--baseline-dimensions needs --baseline"),
        (["--baseline", "bundle", "--conditions", "bm25"], "bm25 uses no model"),
    ],
)
def test_eval_rejects_invalid_baseline_options(arguments, message, capsys):
    assert main(["eval", "retrieval", "synthetic", *arguments]) == 1
    assert message in capsys.readouterr().err


def test_beir_report_counts_missing_documents(eval_command, capsys):
    Path("beir/qrels").mkdir(parents=True)
    Path("beir/corpus.jsonl").write_text('{"_id": "a", "text": "x"}\n{"_id": "q", "text": "y"}\n')
    Path("beir/queries.jsonl").write_text('{"_id": "q", "text": "y"}\n')
    Path("beir/qrels/test.tsv").write_text("query-id\tcorpus-id\tscore\nq\ta\t1\nq\tabsent\t1\n")
    scores = [run["means"]["Document nDCG@10"] for run in eval_command("retrieval", "beir")["runs"]]
    assert scores == pytest.approx([1 / (1 + 1 / np.log2(3))] * 5)
    assert "count as misses: 1" in capsys.readouterr().out


def test_needle_report_covers_every_trial(eval_command):
    sizes = ["--lengths", "64", "128", "--positions", "3", "--needles", "3"]
    report = eval_command("needle", *sizes, "--html", "out.html")
    assert len(report["trials"]) == 3 * 4 * 2 * 3 * 3 * 3
    row_counts = [len(report[name]) for name in ("length", "category", "form", "expansion")]
    assert row_counts == [6, 9, 9, 12]
    for trial in report["trials"]:
        if trial["condition"] == "independent":
            assert trial["score"] == pytest.approx(max(trial["control"], trial["alone"]))
    assert Path("out.html").read_text().count("<img") == 3
