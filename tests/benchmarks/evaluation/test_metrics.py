"""Metrics on small cases. Each chunk is one character, so its offset equals its index."""

from math import log2

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from latechunk_bench.evaluation import ranking
from latechunk_bench.evaluation.comparison import compare_scores
from latechunk_bench.evaluation.dataset import Dataset, GoldLabel, Query
from latechunk_bench.evaluation.metrics import Chunking, compute_metrics
from latechunk_bench.evaluation.needle.report import compute_needle_metrics
from latechunk_bench.evaluation.needle.trials import Trial


def create_spans(*chunks):
    return [(chunk, chunk + 1) for chunk in chunks]


def compute_scores(scores, *golds, k=(1, 2), decoys=()):
    """`scores` has the chunk scores of each document. Each of `golds` has one query's labels."""
    queries = [Query(str(n), "?", gold, decoys=list(decoys)) for n, gold in enumerate(golds)]
    dataset = Dataset("set", {id: ["x"] * len(chunks) for id, chunks in scores.items()}, queries)
    rows = np.array(
        [[score for id in dataset.document_indices for score in scores[id]]] * len(golds), "f"
    )
    chunking = Chunking(dataset, [np.arange(len(chunks)) + 1 for chunks in dataset.contents])
    actual = compute_metrics(chunking, lambda chunks, queries: rows[queries, chunks], k)
    return {name: values[0] if len(golds) == 1 else values for name, values in actual.items()}


def test_documents_rank_by_max_chunk_score_and_answers_rank_globally():
    actual = compute_scores(
        {"a": [0.9, 0.8], "b": [0.7, 0.1], "c": []}, [GoldLabel("b", create_spans(0))], k=(1, 2, 3)
    )
    assert actual == pytest.approx(
        {"Document@1": 0, "Document@2": 1, "Document@3": 1, "Document nDCG@10": 1 / log2(3)}
        | {"Answer@1": 0, "Answer@2": 0, "Answer@3": 1, "Chunk nDCG@10": 1 / log2(4)}
    )


def test_metrics_handle_multiple_graded_documents():
    golds = [
        GoldLabel("c", create_spans(0), [[create_spans(1)]], grade=2),
        GoldLabel("b", create_spans(0), [[create_spans(2)]]),
    ]
    actual = compute_scores({"a": [0.9], "b": [0.8, 0.2, 0.1], "c": [0.7, 0.6]}, golds)
    assert actual["Document nDCG@10"] == pytest.approx((1 / log2(3) + 2 / 2) / (2 + 1 / log2(3)))
    # Only the evidence of b, which ranks higher, counts.
    assert (actual["EvidenceRecall@1"], actual["EvidenceRecall@2"]) == (0, 1)


def test_evidence_recall_requires_all_spans_and_excludes_best_answer():
    groups = [[create_spans(2, 3), create_spans(5)], [create_spans(4), create_spans(2)]]
    actual = compute_scores(
        {"a": [9, 8, 7, 6, 5, 4]}, [GoldLabel("a", create_spans(0, 1), groups)], k=(1, 2, 3)
    )
    assert [actual[f"EvidenceRecall@{k}"] for k in (1, 2, 3)] == [0, 0.5, 1]
    assert [actual[f"AllEvidence@{k}"] for k in (1, 2, 3)] == [0, 0, 1]


@pytest.mark.parametrize(("distractor_count", "expected"), [(9, 1), (10, 0)])
def test_evidence_recall_is_zero_beyond_ranking_depth(distractor_count, expected):
    scores = {str(distractor): [0.9] for distractor in range(distractor_count)} | {
        "gold": [0.5, 0.4]
    }
    actual = compute_scores(
        scores, [GoldLabel("gold", create_spans(0), [[create_spans(1)]])], k=(10, 11)
    )
    assert actual["Document@11"] == 1
    assert actual["Document@10"] == actual["EvidenceRecall@11"] == expected
    assert actual["Document nDCG@10"] == pytest.approx(expected / log2(11))


def test_metrics_are_nan_for_query_without_spans():
    actual = compute_scores(
        {"a": [2, 1]}, [GoldLabel("a", create_spans(0), [[create_spans(1)]])], [GoldLabel("a")]
    )
    for metric in ("EvidenceRecall@1", "AllEvidence@1", "Answer@1", "Chunk nDCG@10"):
        np.testing.assert_array_equal(actual[metric], [1, np.nan])


def test_beir_ignores_the_query_id_and_scores_missing_documents_as_misses():
    ids = [f"d{rank}" for rank in range(1, 13)]
    queries = [
        Query("d1", "?", [GoldLabel("d2")]),
        Query("d2", "?", [GoldLabel("d11")]),
        Query("d3", "?", [GoldLabel("d3")]),
        Query("q4", "?", [GoldLabel("d1"), GoldLabel("absent")]),
        Query("q5", "?", []),
    ]
    dataset = Dataset("set", dict.fromkeys(ids, "x"), queries, is_beir=True)
    rows = np.array([[-ids.index(id) for id in dataset.document_indices]] * len(queries), "f")
    chunking = Chunking(dataset, [np.array([1])] * len(ids))
    scores = compute_metrics(chunking, lambda chunks, queries: rows[queries, chunks], [1, 10])
    expected_ndcg = [1, 1 / log2(11), 0, 1 / (1 + 1 / log2(3)), 0]
    assert scores["Document nDCG@10"] == pytest.approx(expected_ndcg)
    assert scores["Document@1"].tolist() == [1, 0, 0, 1, 0]
    assert scores["Document@10"].tolist() == [1, 1, 0, 1, 0]


def test_tie_breaking_favors_no_label():
    tied = {id: [1] for id in "abcd"}
    actual = compute_scores(tied, *([GoldLabel(id, create_spans(0))] for id in tied))
    assert (actual["Document@1"].sum(), actual["Answer@2"].sum()) == (1, 2)
    assert sorted(actual["Chunk nDCG@10"]) == pytest.approx([1 / log2(n) for n in (5, 4, 3, 2)])
    decoys = [GoldLabel(id, create_spans(0)) for id in "bcd"]
    for distractor, expected in [(0, 1 / 3), (1, 1 / 4), (2, 0)]:
        assert (
            compute_scores(
                tied | {"d": [distractor]}, [GoldLabel("a", create_spans(0))], decoys=decoys
            )["Among decoys"]
            == expected
        )


def test_find_chunks_ignores_edge_whitespace_and_empty_chunks():
    gold = GoldLabel("a")
    dataset = Dataset("set", {"a": ["One. ", "Two.", "", " Three."]}, [Query("1", "?", [gold])])
    chunking = Chunking(dataset, [np.array([5, 9, 9, 16])])
    assert chunking.find_chunks(gold, [(4, 10)]) == {1}
    assert chunking.find_chunks(gold, [(8, 11)]) == {1, 3}


@given(st.lists(st.integers(0, 9), min_size=1, max_size=12), st.integers(1, 7), st.integers(1, 5))
def test_blockwise_ranking_matches_full_sort(sizes, block_size, k):
    starts = np.cumsum([0, *sizes])
    scores = np.random.default_rng(sizes).integers(0, 6, (3, starts[-1])).astype(np.float32)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ranking, "_BLOCK_CHUNKS", block_size)
        actual = ranking.rank_top_k(lambda chunks, queries: scores[queries, chunks], 3, starts, k)
    document_indices = np.repeat(np.arange(len(sizes)), sizes)
    for row, chunks, documents in zip(scores, *actual, strict=True):
        order = np.argsort(-row, kind="stable")
        assert chunks[chunks >= 0].tolist() == order[:k].tolist()
        assert (
            documents[documents >= 0].tolist() == list(dict.fromkeys(document_indices[order]))[:k]
        )


def test_bootstrap_is_paired():
    noisy = np.random.default_rng(0).random(400)
    [shifted] = compare_scores({"m": noisy - 0.01}, {"m": noisy})
    assert (shifted.low, shifted.high) == pytest.approx((-0.01, -0.01))
    assert shifted.exceeds_max_drop(0.9) and not shifted.exceeds_max_drop(1.1)
    # Differences of 1 and -1 have a standard error of 1 / sqrt(400).
    [even] = compare_scores({"m": np.arange(400) % 2.0}, {"m": 1 - np.arange(400) % 2.0})
    assert (even.low, even.high) == pytest.approx((-1.96 / 20, 1.96 / 20), abs=0.005)


def test_needle_metrics_match_expected_values():
    cases = [(0, 0.6, 0.2), (0.5, 0.4, 0.4), (1, 0.2, 0.3)]
    actual = compute_needle_metrics(
        [Trial("whole", 0, 128, "diet", "plain", *case, needle_score=0.8) for case in cases]
    )
    assert actual == pytest.approx(
        {
            "Normalised similarity": 0.5,
            "Comparative ratio": (1 + 0.5 + 0) / 3,
            "Separation": 0.1,
            "Effect size": 0.1 / np.sqrt((0.08 / 3 + 0.02 / 3) / 2),
            "AUC": (3 + 2.5 + 0.5) / 9,
            "Correlation": -1,
            "Slope": -0.4,
        }
        | {"Start": 0.6, "Middle": 0.4, "End": 0.2}
    )
