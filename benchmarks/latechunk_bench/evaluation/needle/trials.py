"""Score haystacks with and without their needle."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from random import Random
from typing import Annotated

import numpy as np

from latechunk.core.vectors import normalize_vectors
from latechunk.utils.array_types import FloatArray
from latechunk.utils.serialization import Key
from latechunk_bench.evaluation.embedding_cache import EmbeddingCache
from latechunk_bench.evaluation.needle.haystacks import (
    EXPANSIONS,
    HaystackGenerator,
    Needle,
    insert_needle,
)

_RESERVED_NEEDLE_TOKENS = 24  # includes the model's document prefix


@dataclass(frozen=True)
class Trial:
    """The cosines of one question with one needle at one position in one haystack."""

    condition: Annotated[str, Key("condition")]
    expansion: Annotated[int, Key("expansion")]
    length: Annotated[int, Key("length")]
    category: Annotated[str, Key("category")]
    form: Annotated[str, Key("form")]
    position: Annotated[float, Key("position")]
    score: Annotated[float, Key("score")]
    control_score: Annotated[float, Key("control")]
    """The score of the same haystack without the needle."""
    needle_score: Annotated[float, Key("alone")]
    """The score of the needle without a haystack."""


@dataclass(frozen=True)
class TrialGrid:
    """The parameter grid of a needle test. `positions` is the number of needle positions."""

    needles: Sequence[Needle]
    lengths: Sequence[int]
    positions: int
    forms: Sequence[str]
    conditions: Sequence[str]
    window: int
    seed: int = 0


def run_trials(
    grid: TrialGrid,
    generator: HaystackGenerator,
    document_cache: EmbeddingCache,
    query_cache: EmbeddingCache,
) -> Iterator[Trial]:
    """Yield a trial for each point of `grid`, on haystacks from `generator`."""
    positions = np.linspace(0, 1, grid.positions).tolist() if grid.positions > 1 else [0.5]
    cases = [(form, position) for form in grid.forms for position in positions]
    for needle in grid.needles:
        questions = normalize_vectors(
            query_cache.embed_queries(
                [needle.expand_question(word_count) for word_count in EXPANSIONS]
            )
        )
        texts = [[needle.forms[form]] for form, _ in cases]
        needle_scores = _score_documents(texts, "whole", questions, document_cache, grid.window)
        for length in grid.lengths:
            haystack = generator.generate_haystack(
                length - _RESERVED_NEEDLE_TOKENS, Random(f"{grid.seed} {length} {needle.question}")
            )
            documents = [[sentence for sentence, _ in haystack]]
            documents += [
                insert_needle(haystack, needle.forms[form], position) for form, position in cases
            ]
            for condition in grid.conditions:
                control_scores, *scores = _score_documents(
                    documents, condition, questions, document_cache, grid.window
                )
                for case, score, needle_score in zip(cases, scores, needle_scores, strict=True):
                    for word_count, *values in zip(
                        EXPANSIONS, score, control_scores, needle_score, strict=True
                    ):
                        yield Trial(
                            condition,
                            word_count,
                            length,
                            needle.category,
                            *case,
                            *map(float, values),
                        )


def _score_documents(
    documents: list[list[str]],
    condition: str,
    questions: FloatArray,
    cache: EmbeddingCache,
    window: int,
) -> list[FloatArray]:
    """Return each document's maximum chunk cosine with each of `questions`."""
    if condition == "independent":
        chunks = list(dict.fromkeys(chunk for document in documents for chunk in document))
        chunk_scores = _score_documents(
            [[chunk] for chunk in chunks], "whole", questions, cache, window
        )
        scores_by_chunk = dict(zip(chunks, chunk_scores, strict=True))
        min_scores = np.full(len(questions), -1, np.float32)
        return [
            np.max([min_scores, *(scores_by_chunk[chunk] for chunk in document)], axis=0)
            for document in documents
        ]
    if condition == "whole":
        results = cache.embed_without_context(lambda: map(" ".join, documents), condition, window)
    else:
        results = cache.embed_documents(lambda: documents, condition, window)
    return [
        (normalize_vectors(result.vectors) @ questions.T).max(axis=0, initial=-1)
        for result in results
    ]
