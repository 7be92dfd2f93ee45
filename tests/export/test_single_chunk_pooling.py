"""Pooling of a single-chunk document, against sentence-transformers on real weights."""

import json
import shutil
from dataclasses import replace
from urllib.request import Request, urlopen

import numpy as np
import pytest
from huggingface_hub import InferenceClient
from sentence_transformers import SentenceTransformer

from latechunk import Client, Embedder
from latechunk.core.requests import TASKS, Section
from latechunk.core.vectors import compute_cosines
from latechunk_export import export
from latechunk_export.checkpoint import Checkpoint
from support import DEFAULT_MODEL, TEXTS, start_server

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
MIN_COSINE = 0.99999

WORDS = TEXTS["english"].replace(".", "").lower().split()
# Each is one sentence. The longest exceeds every default window.
SENTENCES = ["Yes", " Rent? \n", " ", "灯塔", *(" ".join(WORDS[:n]) for n in (2, 10, 70, 150))]


@pytest.fixture(scope="module")
def minilm_bundle(tmp_path_factory):
    bundle = tmp_path_factory.mktemp("minilm") / "bundle"
    export(MINILM, bundle, precision="float", progress=False)
    return bundle


def assert_matches_reference(model, expected):
    for documents in (SENTENCES, [[text] for text in SENTENCES]):
        results = model.embed_documents(documents)
        assert [result.windows for result in results] == [1] * len(SENTENCES)
        vectors = np.concatenate([result.vectors for result in results])
        assert compute_cosines(vectors, expected).min() >= MIN_COSINE
    [result] = model.stream_document([SENTENCES[-1]], window=16)
    assert compute_cosines(result.vectors, expected[-1:]).min() >= MIN_COSINE


@pytest.fixture(scope="module")
def minilm_server(minilm_bundle):
    with start_server(minilm_bundle, api_port=0) as server:
        yield server


def test_embedder_grpc_and_http_match_sentence_transformers(minilm_bundle, minilm_server):
    expected = SentenceTransformer(MINILM, device="cpu").encode(SENTENCES)
    with Embedder(minilm_bundle) as model:
        assert_matches_reference(model, expected)
    with Client(minilm_server.address) as client:
        assert_matches_reference(client, expected)
        for inputs in (SENTENCES, [[text] for text in SENTENCES]):
            request = Request(
                f"http://127.0.0.1:{minilm_server.ports['api']}/v1/embeddings",
                json.dumps({"model": MINILM, "input": inputs}).encode(),
                {"Content-Type": "application/json"},
            )
            with urlopen(request) as response:
                items = json.load(response)["data"]
            vectors = [item.get("data", [item])[0]["embedding"] for item in items]
            assert compute_cosines(np.array(vectors), expected).min() >= MIN_COSINE


def create_tei_client(server):
    return InferenceClient(f"http://127.0.0.1:{server.ports['api']}", token="none")


def test_unnormalized_tei_vector_is_mean_of_token_states(minilm_server):
    reference = SentenceTransformer(MINILM, device="cpu")
    token_states = reference.encode(SENTENCES, output_value="token_embeddings")
    actual = create_tei_client(minilm_server).feature_extraction(SENTENCES, normalize=False)
    np.testing.assert_allclose(actual, [s.mean(0).numpy() for s in token_states], atol=1e-4)


def test_tei_truncate_cuts_nothing(minilm_server):
    texts = [start + " rent" * 600 + end for start in ("old", "new") for end in (" paid", " late")]
    vectors = create_tei_client(minilm_server).feature_extraction(texts, truncate=True)
    assert len(np.unique(vectors, axis=0)) == 4


def test_prefix_is_pooled_as_in_sentence_transformers(models):
    reference = SentenceTransformer(DEFAULT_MODEL, device="cpu")
    expected = reference.encode(SENTENCES, prompt="search_document: ")
    embedder = models.get_embedder("real", "float")
    assert_matches_reference(embedder, expected)

    # TEI's routes send these parameters.
    for prefix, prompt in ("none", ""), ("query", "search_query: "):
        expected = reference.encode(SENTENCES[:6], prompt=prompt)
        for task in TASKS:
            params = replace(embedder.info.resolve_params(task), prefix=prefix)
            results = embedder.submit([Section([text]) for text in SENTENCES[:6]], params).result()
            vectors = np.concatenate([result.vectors for result in results])
            assert compute_cosines(vectors, expected).min() >= MIN_COSINE


def test_default_prompt_and_do_lower_case_match_sentence_transformers(tmp_path):
    checkpoint = Checkpoint(MINILM)
    assert checkpoint.weights
    directory = shutil.copytree(checkpoint.directory, tmp_path / "checkpoint")
    config = {"prompts": {"search": "Find Passages about: "}, "default_prompt_name": "search"}
    (directory / "config_sentence_transformers.json").write_text(json.dumps(config))
    config = {"max_seq_length": 256, "do_lower_case": True}
    (directory / "sentence_bert_config.json").write_text(json.dumps(config))
    export(directory, tmp_path / "bundle", precision="float", progress=False)
    expected = SentenceTransformer(str(directory), device="cpu").encode(SENTENCES)
    with Embedder(tmp_path / "bundle") as model:
        assert_matches_reference(model, expected)
        assert compute_cosines(model.embed_queries(SENTENCES), expected).min() >= MIN_COSINE


@pytest.mark.parametrize(("word_count", "window_count"), [(400, 1), (1000, 3)])
def test_text_past_max_seq_length_is_not_truncated(minilm_bundle, word_count, window_count):
    documents = [["rent " * word_count + ending * 50] for ending in ("paid ", "late ")]
    with Embedder(minilm_bundle) as model:
        first, second = model.embed_documents(documents)
    assert (first.tokens, first.windows) == (word_count + 52, window_count)
    assert compute_cosines(first.vectors, second.vectors).max() < 0.999
