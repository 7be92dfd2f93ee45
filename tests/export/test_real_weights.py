"""nomic-ai/modernbert-embed-base, downloaded from the Hub."""

import numpy as np
import pytest
from sentence_transformers import SentenceTransformer

from cuda_reference import run_cuda_graph
from latechunk import Embedder
from latechunk.bundle.loader import Bundle
from latechunk.core.vectors import compute_cosines
from latechunk.text.chunking import split_sentences
from latechunk.text.windows import plan_windows
from latechunk_bench.evaluation.loaders import load_dataset
from support import (
    DEFAULT_MODEL,
    EDGE_CASE_DOCUMENTS,
    ROOT,
    TEXTS,
    assert_embeddings_equal,
    run_graph,
)

QUERIES = ["What is the monthly rent?", "Wie hoch ist die Miete?", "灯塔在哪里", "a", ""]
QUERIES += [sentence.strip() for sentence in split_sentences(TEXTS["english"])[:40]]

MIN_SENTENCE_COSINE = 0.98
# A token that rounding moves across the attention-sink threshold takes a chunk of up to this many
# tokens below MIN_SENTENCE_COSINE, so the cpu target routes its window. See docs/accuracy.md.
SHORT_CHUNK_TOKENS = 10
MIN_ROUTED_COSINE = 0.999
PASSAGE_TOKENS = 64

# Headings, dates and captions: short chunks whose delimiters compete to become attention sinks.
ARTICLE_WITH_HEADINGS = """\
Date: 2019-04-17
Abstract
We sampled 212 wells in three river valleys and tested each for nitrate, arsenic and coliform \
bacteria.
Methods.
Ethics statement. Every household gave written consent before its well was sampled. Sampling. \
Two bottles were filled at each visit and kept on ice until they reached the laboratory.
Results
Nitrate exceeded the limit in 31 wells, most of them within 200 m of a field. See Fig. 2 . \
Shallow wells were affected more often than deep ones. Table. Arsenic was rare.
Discussion
A single visit cannot show seasonal change, so the survey should be repeated after the rains.
Acknowledgments
We thank the valley councils, the drivers, and the families who let us into their yards.
Funding
This work was supported by regional water grants 41-0877 and 41-0902.
References
1. Groundwater survey manual. Accessed May 3, 2019.
2. Limits for drinking water. Accessed May 9, 2019.
"""


def create_chunks(models, names, tokens):
    """Return sentences, taken evenly from the texts `names`, with up to `tokens` tokens."""
    tokenizer = Bundle(models.get_bundle("real", "float")).load_tokenizer()
    chunks = []
    for index, name in enumerate(names):
        share = tokens * (index + 1) // len(names)
        for sentence in split_sentences(TEXTS[name]):
            if len(tokenizer.encode_document([*chunks, sentence]).ids) > share:
                break
            chunks.append(sentence)
    assert len(tokenizer.encode_document(chunks).ids) > 0.75 * tokens
    return chunks


def join_passages(models, chunks):
    """Join `chunks` into passages of at least `PASSAGE_TOKENS` tokens."""
    count, joined = Bundle(models.get_bundle("real", "float")).load_tokenizer().count_tokens, [""]
    for chunk in reversed(chunks):
        if count(joined[0]) >= PASSAGE_TOKENS:
            joined.insert(0, "")
        joined[0] = chunk + joined[0]
    return joined if count(joined[0]) >= PASSAGE_TOKENS else ["".join(joined[:2]), *joined[2:]]


def compute_int8_cosines(models, documents):
    fp32, int8 = (
        models.get_embedder("real", p).embed_documents(documents, window=8192)
        for p in ("float", "int8")
    )
    assert all(result.windows == 1 for result in int8)
    return np.concatenate(
        [compute_cosines(a.vectors, b.vectors) for a, b in zip(fp32, int8, strict=True)]
    )


def test_float_matches_transformers(models):
    reference_model = models.get_reference_model("real")
    documents = [*EDGE_CASE_DOCUMENTS.values(), create_chunks(models, ["english", "russian"], 3000)]
    expected = reference_model.compute_pooled(
        [reference_model.encode_document(chunks) for chunks in documents]
    )
    results = models.get_embedder("real", "float").embed_documents(documents, window=8192)
    for result, pooled in zip(results, expected, strict=True):
        assert compute_cosines(result.vectors, pooled).min() >= 0.99999


@pytest.mark.parametrize("dimensions", [256, 768])
def test_queries_match_sentence_transformers(models, dimensions):
    reference_model = SentenceTransformer(DEFAULT_MODEL, truncate_dim=dimensions, device="cpu")
    expected = reference_model.encode([f"search_query: {query}" for query in QUERIES])
    fp32, int8 = (
        compute_cosines(
            models.get_embedder("real", p).embed_queries(QUERIES, dimensions=dimensions), expected
        )
        for p in ("float", "int8")
    )
    assert fp32.min() >= 0.99999
    assert int8.mean() >= 0.999


@pytest.mark.parametrize(
    ("tokens", "groups"),
    [
        (512, [[name] for name in TEXTS]),
        (2048, [["source_code", "english"], ["hindi", "japanese", "german"]]),
        pytest.param(8192, [list(TEXTS)], marks=pytest.mark.thorough),
    ],
    ids=["512", "2048", "8192"],
)
def test_int8_matches_float_on_held_out_passages(models, tokens, groups):
    cosine = compute_int8_cosines(
        models, [join_passages(models, create_chunks(models, g, tokens)) for g in groups]
    )
    print(f"{tokens}: {len(cosine)} passages, mean {cosine.mean():.5f}, min {cosine.min():.5f}")
    assert cosine.mean() >= 0.999
    assert cosine.min() >= 0.995


def print_tail_statistics(cosine):
    print(
        f"{len(cosine)} sentences, mean {cosine.mean():.5f}, min {cosine.min():.5f}, "
        f"{(cosine < 0.995).sum()} under 0.995, {(cosine < 0.98).sum()} under 0.98"
    )


def test_int8_bounds_mean_and_worst_sentence_at_default_options(models):
    expected, actual = (
        np.concatenate([d.vectors for d in models.get_embedder("real", p).stream(TEXTS.values())])
        for p in ("float", "int8")
    )
    cosine = compute_cosines(actual, expected)
    print_tail_statistics(cosine)
    assert cosine.mean() >= 0.999
    assert np.quantile(cosine, 0.01) >= 0.995
    assert cosine.min() >= MIN_SENTENCE_COSINE


def test_int8_matches_float_in_windows_with_short_headings(models):
    expected, actual = (
        models.get_embedder("real", precision).embed_documents([ARTICLE_WITH_HEADINGS])[0].vectors
        for precision in ("float", "int8")
    )
    cosine = compute_cosines(actual, expected)
    print_tail_statistics(cosine)
    assert cosine.min() >= MIN_ROUTED_COSINE


def test_int8_bounds_worst_one_word_query(models):
    words = sorted(set(ARTICLE_WITH_HEADINGS.split()))[::3]
    expected, actual = (
        models.get_embedder("real", precision).embed_queries(words)
        for precision in ("float", "int8")
    )
    assert compute_cosines(actual, expected).min() >= MIN_SENTENCE_COSINE


@pytest.mark.thorough
def test_int8_bounds_worst_short_sentence_of_covid_qa(models):
    if not (path := ROOT.parent / "shared/data/covid-qa.json.gz").exists():
        pytest.skip("COVID-QA is not in ../shared/data")
    bundle = Bundle(models.get_bundle("real", "int8"))
    tokenizer = bundle.load_tokenizer()
    windows = [
        window
        for chunks in map(split_sentences, load_dataset(str(path)).contents)
        for window in plan_windows(
            tokenizer.encode_document(chunks, from_raw_text=True),
            range(len(chunks)),
            bundle.manifest.window,
        )
        if np.diff(window.spans).min() <= SHORT_CHUNK_TOKENS
    ]
    expected, actual = (
        np.concatenate(
            [
                run_graph(models.get_bundle("real", precision), windows[start : start + 64]).pooled
                for start in range(0, len(windows), 64)
            ]
        )
        for precision in ("float", "int8")
    )
    cosine = compute_cosines(actual, expected)
    print_tail_statistics(cosine)
    assert cosine.min() >= MIN_ROUTED_COSINE


@pytest.mark.thorough
def test_int8_keeps_the_mean_over_single_sentences(models):
    cosine = compute_int8_cosines(models, list(TEXTS.values()))
    print_tail_statistics(cosine)
    assert cosine.mean() >= 0.999


@pytest.mark.thorough
@pytest.mark.parametrize("target", ["cuda-w8a8", "cuda"])
def test_gpu_targets_match_float(models, target):
    """`cuda-w8a8` on PyTorch's CPU kernels, and `cuda` a node at a time."""
    documents = [
        join_passages(models, create_chunks(models, [name], 512)) for name in ("german", "hindi")
    ]
    documents.append(join_passages(models, create_chunks(models, ["english", "source_code"], 2048)))
    fp32 = [d.vectors for d in models.get_embedder("real", "float").stream(documents, window=8192)]
    bundle = models.get_bundle("real", "int8", target)
    if target == "cuda":
        sequences = map(Bundle(bundle).load_tokenizer().encode_document, documents)
        vectors = [run_cuda_graph(bundle, [sequence]).pooled for sequence in sequences]
    else:
        vectors = [d.vectors for d in Embedder(bundle, device="cpu").stream(documents, window=8192)]
    cosine = compute_cosines(np.concatenate(vectors), np.concatenate(fp32))
    print(f"{target}: {len(cosine)} passages, mean {cosine.mean():.5f}, min {cosine.min():.5f}")
    assert cosine.mean() >= 0.999
    assert cosine.min() >= 0.995


def test_no_layer_has_to_stay_in_float(models):
    accuracy = Bundle(models.get_bundle("real", "int8")).manifest.accuracy
    assert accuracy.mean_cosine >= 0.999
    assert accuracy.min_cosine >= MIN_SENTENCE_COSINE
    assert accuracy.float_layers == []


def test_vectors_are_batch_invariant_and_equal_over_grpc(models):
    documents = [*EDGE_CASE_DOCUMENTS.values(), TEXTS["english"][:700], TEXTS["german"][:300]]
    local = models.get_embedder("real", "int8")
    alone = [local.embed_documents([each])[0] for each in documents]
    assert_embeddings_equal(local.embed_documents(documents), alone)
    assert_embeddings_equal(models.get_client("real", "int8").embed_documents(documents), alone)


def test_context_ties_a_rent_to_its_tenant(models):
    model = models.get_embedder("real", "int8")
    leases = [path.read_text() for path in sorted(ROOT.glob("examples/documents/lease-*.txt"))]
    rents = [
        vector
        for text, result in zip(leases, model.embed_documents(leases, window=8192), strict=True)
        for vector, (start, end) in zip(result.vectors, result.spans, strict=True)
        if "The monthly rent is" in text[start:end]
    ]
    tenants = ["bakery", "dental clinic", "bicycle repair shop", "animal hospital"]
    queries = model.embed_queries([f"What rent does the {tenant} pay?" for tenant in tenants])
    assert np.argmax(queries @ np.array(rents).T, axis=1).tolist() == [0, 1, 2, 3]
