"""Per-query retrieval metrics: from 0 to 1, or NaN where a metric does not apply."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np
import pytrec_eval

from latechunk.utils.array_types import Array, FloatArray, IndexArray
from latechunk_bench.evaluation.dataset import Dataset, GoldLabel, Query, Span
from latechunk_bench.evaluation.ranking import rank_top_k
from latechunk_bench.evaluation.scorers import Scorer

CHUNK_NDCG, DOCUMENT_NDCG = "Chunk nDCG@10", "Document nDCG@10"
AMONG_DECOYS = "Among decoys"

_RANKING_DEPTH = 10  # for nDCG, and for the documents whose evidence is scored
_TIE_TOLERANCE = 1e-6

Scores = dict[str, Array]


@dataclass(frozen=True)
class Chunking:
    """Maps the documents and spans of `dataset` to corpus-wide chunk indices."""

    dataset: Dataset
    ends: list[IndexArray]
    """The end offset of each chunk in characters, by document."""

    @cached_property
    def starts(self) -> IndexArray:
        """The index of each document's first chunk, followed by the total chunk count."""
        return np.cumsum([0, *map(len, self.ends)])

    def iter_texts(self) -> Iterable[str]:
        """Yield the text of every chunk, in index order."""
        for document_index, ends in enumerate(self.ends):
            text = self.dataset.get_text(document_index)
            yield from (text[start:end] for start, end in pairwise([0, *ends]))

    def get_chunk_slice(self, gold: GoldLabel) -> slice:
        """Return the chunk indices of the document of `gold`."""
        document_index = self.dataset.document_indices[gold.document]
        return slice(int(self.starts[document_index]), int(self.starts[document_index + 1]))

    def find_chunks(self, gold: GoldLabel, spans: Iterable[Span]) -> set[int]:
        """Return the chunks of `gold`'s document that overlap the whitespace-stripped `spans`."""
        document_index = self.dataset.document_indices[gold.document]
        text, ends = self.dataset.get_text(document_index), self.ends[document_index]
        first_chunk = int(self.starts[document_index])
        chunk_indices: set[int] = set()
        is_nonempty = np.diff(ends, prepend=0) > 0
        for start, end in spans:
            span_text = text[start:end]
            offsets = [end - len(span_text.lstrip()), start + len(span_text.rstrip()) - 1]
            first, last = np.searchsorted(ends, offsets, "right")
            chunk_indices |= {first_chunk + i for i in range(first, last + 1) if is_nonempty[i]}
        return chunk_indices


def compute_metrics(
    chunking: Chunking, scorer: Scorer, cutoffs: Sequence[int], *, documents_only: bool = False
) -> Scores:
    """Rank with `scorer`, and return each metric's per-query scores at each of `cutoffs`.

    With `documents_only`, the chunk-level metrics are omitted.
    """
    if chunking.dataset.is_beir:
        return _compute_beir_metrics(chunking, scorer, cutoffs)
    queries, document_indices = chunking.dataset.queries, chunking.dataset.document_indices
    ranking = rank_top_k(scorer, len(queries), chunking.starts, max(*cutoffs, _RANKING_DEPTH))
    scores: Scores = defaultdict(lambda: np.full(len(queries), np.nan))
    grades = [
        {document_indices[gold.document]: gold.grade for gold in query.gold} for query in queries
    ]
    scores |= _score_documents(grades, ranking.documents, cutoffs)
    if documents_only:
        return dict(scores)

    answers = [
        {
            chunk: gold.grade
            for gold in query.gold
            for chunk in chunking.find_chunks(gold, gold.answers)
        }
        for query in queries
    ]
    scores[CHUNK_NDCG] = _compute_ndcg(answers, ranking.chunks)
    for k in cutoffs:
        scores[f"Answer@{k}"] = _compute_hit_rate(answers, ranking.chunks[:, :k])
    for query_index, query in enumerate(queries):
        evaluator = _QueryEvaluator(chunking, scorer, query_index, query)
        if any(gold.evidence for gold in query.gold):
            recalls = evaluator.compute_evidence_recall(
                ranking.documents[query_index, :_RANKING_DEPTH], cutoffs
            )
            for k, recall in zip(cutoffs, recalls, strict=True):
                scores[f"EvidenceRecall@{k}"][query_index] = recall
                scores[f"AllEvidence@{k}"][query_index] = np.floor(recall)
        if query.decoys and answers[query_index]:
            scores[AMONG_DECOYS][query_index] = evaluator.compute_decoy_accuracy()
    return {name: values for name, values in scores.items() if not np.isnan(values).all()}


def _compute_beir_metrics(chunking: Chunking, scorer: Scorer, cutoffs: Sequence[int]) -> Scores:
    """Score documents by the protocol that `Dataset.is_beir` describes."""
    queries, indices = chunking.dataset.queries, dict(chunking.dataset.document_indices)
    depth = max(*cutoffs, _RANKING_DEPTH)
    ranked = rank_top_k(scorer, len(queries), chunking.starts, depth + 1).documents
    is_query = ranked == np.array([[indices.get(query.id, -1)] for query in queries])
    ranked = np.take_along_axis(ranked, np.argsort(is_query, kind="stable")[:, :depth], axis=1)
    # An absent document gets an index that no ranking contains, so it lowers nDCG as a miss.
    grades = [
        {indices.setdefault(gold.document, len(indices)): gold.grade for gold in query.gold}
        for query in queries
    ]
    scores = _score_documents(grades, ranked, cutoffs)
    return {metric: np.nan_to_num(values) for metric, values in scores.items()}


def _score_documents(
    grades: list[dict[int, int]], ranked: IndexArray, cutoffs: Sequence[int]
) -> Scores:
    recalls = {f"Document@{k}": _compute_hit_rate(grades, ranked[:, :k]) for k in cutoffs}
    return {DOCUMENT_NDCG: _compute_ndcg(grades, ranked)} | recalls


@dataclass
class _QueryEvaluator:
    chunking: Chunking
    scorer: Scorer
    query_index: int
    query: Query

    def compute_evidence_recall(
        self, top_documents: IndexArray, cutoffs: Sequence[int]
    ) -> list[float]:
        """Return the evidence recall of the top-ranked gold document at each of `cutoffs`."""
        chunking = self.chunking
        golds = {chunking.dataset.document_indices[gold.document]: gold for gold in self.query.gold}
        gold = next((golds[index] for index in top_documents if index in golds), None)
        if gold is None or not gold.evidence:
            return [0.0 if gold is None else np.nan] * len(cutoffs)
        first_chunk = chunking.get_chunk_slice(gold).start
        order = (first_chunk + np.argsort(-self._score_chunks(gold), kind="stable")).tolist()
        answers = chunking.find_chunks(gold, gold.answers)
        # The best answer chunk does not count toward k. Evidence in that chunk is recalled.
        best_answer = [chunk for chunk in order if chunk in answers][:1]
        others = [chunk for chunk in order if chunk not in best_answer]
        groups = [[chunking.find_chunks(gold, spans) for spans in group] for group in gold.evidence]
        retrieved_by_cutoff = ({*best_answer, *others[:k]} for k in cutoffs)
        return [
            float(np.mean([any(map(retrieved.issuperset, group)) for group in groups]))
            for retrieved in retrieved_by_cutoff
        ]

    def compute_decoy_accuracy(self) -> float:
        """Return the probability that the answer outscores every decoy. Ties break randomly."""
        answer_score = max(map(self._score_best_answer, self.query.gold))
        decoy_scores = np.array([self._score_best_answer(decoy) for decoy in self.query.decoys])
        is_best = all(decoy_scores <= answer_score + _TIE_TOLERANCE)
        tie_count = np.sum(decoy_scores >= answer_score - _TIE_TOLERANCE)
        return float(is_best / (1 + tie_count))

    def _score_best_answer(self, gold: GoldLabel) -> float:
        first_chunk = self.chunking.get_chunk_slice(gold).start
        rows = [chunk - first_chunk for chunk in self.chunking.find_chunks(gold, gold.answers)]
        return float(self._score_chunks(gold)[rows].max(initial=-np.inf))

    def _score_chunks(self, gold: GoldLabel) -> FloatArray:
        query_slice = slice(self.query_index, self.query_index + 1)
        return self.scorer(self.chunking.get_chunk_slice(gold), query_slice).ravel()


def _compute_hit_rate(relevant: list[dict[int, int]], top_indices: IndexArray) -> Array:
    """Return whether each row of `top_indices` has a relevant item, or NaN if none exists."""
    pairs = zip(relevant, top_indices.tolist(), strict=True)
    return np.array(
        [not grades.keys().isdisjoint(row) if grades else np.nan for grades, row in pairs], float
    )


def _compute_ndcg(relevant: list[dict[int, int]], top_indices: IndexArray) -> Array:
    """Compute trec_eval's nDCG. Ranks are passed as scores, to override its tie-breaking."""
    qrels = {
        str(query_index): {str(index): grade for index, grade in grades.items()}
        for query_index, grades in enumerate(relevant)
        if grades
    }
    run = {
        query_index: {
            str(index): -float(position)
            for position, index in enumerate(top_indices[int(query_index)])
            if index >= 0
        }
        for query_index in qrels
    }
    values = np.full(len(relevant), np.nan)
    if qrels:
        evaluator = pytrec_eval.RelevanceEvaluator(qrels, {f"ndcg_cut.{_RANKING_DEPTH}"})
        for query_index, metrics in evaluator.evaluate(run).items():
            values[int(query_index)] = metrics[f"ndcg_cut_{_RANKING_DEPTH}"]
    return values
