"""TEI's routes, through TEI's clients."""

from unittest.mock import create_autospec

import numpy as np
import openai
import pytest
import requests
from huggingface_hub import InferenceClient
from huggingface_hub.errors import HfHubHTTPError
from langchain_openai import OpenAIEmbeddings
from llama_index.embeddings.text_embeddings_inference import TextEmbeddingsInference
from tokenizers import Tokenizer

from latechunk import Client
from latechunk.core.vectors import normalize_vectors
from latechunk.server.http.tei import tokenization
from support import TEXTS

INPUTS = ["Who pays? And when?", "Café 中 😀 zahlt."]
MODEL = "modernbert-tiny"


def get_url(models, shape):
    return f"http://127.0.0.1:{models.get_server(shape, 'int8').ports['api']}"


@pytest.fixture
def url(models):
    return get_url(models, MODEL)


@pytest.fixture
def embedder(models):
    return models.get_embedder(MODEL, "int8")


def post_json(url, **body):
    response = requests.post(url, json=body)
    assert response.ok, response.text
    return response.json()


def embed_texts(url, inputs, **options):
    return np.float32(post_json(f"{url}/embed", inputs=inputs, **options))


def embed_documents(embedder, texts):
    return np.concatenate([d.vectors for d in embedder.embed_documents([[t] for t in texts])])


def test_prompt_name_selects_prefix(models, shape):
    embedder = models.get_embedder(shape, "int8")
    embed = InferenceClient(get_url(models, shape), token="none").feature_extraction
    queries, documents = embedder.embed_queries(INPUTS), embed_documents(embedder, INPUTS)
    for name, expected in ("query", queries), ("document", documents), ("passage", documents):
        np.testing.assert_array_equal(embed(INPUTS, prompt_name=name), expected)
    for prefixed in queries, documents:
        assert (embed(INPUTS) != prefixed).any(axis=1).all()


def test_caller_supplied_prefix_is_not_repeated(url, embedder):
    text_format = embedder.manifest.text_format
    client = TextEmbeddingsInference(
        MODEL,
        url,
        text_instruction=text_format.document_prefix.strip(),
        query_instruction=text_format.query_prefix.strip(),
    )
    np.testing.assert_array_equal(
        np.float32(client.get_text_embedding_batch(INPUTS)), embed_documents(embedder, INPUTS)
    )
    np.testing.assert_array_equal(
        np.float32([client.get_query_embedding(INPUTS[0])]), embedder.embed_queries(INPUTS[:1])
    )


def test_langchain_client_matches_embed(url, embedder):
    """LangChain reaches TEI through OpenAI's format: its Hugging Face client rejects a URL."""
    options = {"base_url": url, "api_key": "none", "check_embedding_ctx_length": False}
    vectors = OpenAIEmbeddings(model=MODEL, **options).embed_documents(INPUTS)
    np.testing.assert_array_equal(vectors, embed_texts(url, INPUTS))
    vector = OpenAIEmbeddings(model=f"{MODEL}:query", **options).embed_query(INPUTS[0])
    np.testing.assert_array_equal([vector], embedder.embed_queries(INPUTS[:1]))


def test_path_suffix_selects_prompt(url, embedder):
    client = InferenceClient(f"{url}/models/{MODEL}:query", token="none")
    np.testing.assert_array_equal(client.feature_extraction(INPUTS), embedder.embed_queries(INPUTS))


@pytest.mark.parametrize("prompt_name", [None, "query"])
def test_vector_is_independent_of_queue(models, shape, prompt_name, monkeypatch):
    """A short text alone takes the query queue, and beside a long text the document queue."""
    server, url = models.get_server(shape, "int8"), get_url(models, shape)
    long_text = " information" * (server.info.long_window // 20)
    vectors, submit = [], create_autospec(Client.submit, side_effect=Client.submit)
    monkeypatch.setattr(Client, "submit", submit)
    for task, inputs in ("queries", INPUTS[0]), ("documents", [INPUTS[0], long_text]):
        vectors.append(embed_texts(url, inputs, prompt_name=prompt_name)[0])
        assert submit.call_args.args[2].task == task
    np.testing.assert_array_equal(*vectors)


def test_query_longer_than_window_is_embedded_whole(url, embedder):
    text, base_url = " the" * embedder.info.long_window, f"{url}/models/{MODEL}:query"
    [tokens] = post_json(f"{base_url}/tokenize", inputs=text)
    usage = post_json(f"{base_url}/embeddings", input=text)["usage"]
    assert usage["total_tokens"] == len(tokens) > embedder.info.long_window


def test_dimensions_truncates_before_normalization(models, shape):
    embed = InferenceClient(get_url(models, shape), token="none").feature_extraction
    unnormalized = embed(INPUTS, normalize=False)
    assert (abs(np.linalg.norm(unnormalized, axis=1) - 1) > 0.01).all()
    np.testing.assert_array_equal(embed(INPUTS), normalize_vectors(unnormalized))
    np.testing.assert_array_equal(embed(INPUTS, dimensions=7, normalize=False), unnormalized[:, :7])
    np.testing.assert_array_equal(
        embed(INPUTS, dimensions=7), normalize_vectors(unnormalized[:, :7])
    )


@pytest.mark.parametrize("base_path", ["", f"/models/{MODEL}", f"/models/{MODEL}/v1"])
@pytest.mark.parametrize("options", [{}, {"encoding_format": "float", "dimensions": 32}])
def test_openai_route_matches_embed(url, base_path, options):
    client = openai.OpenAI(base_url=url + base_path, api_key="none")
    response = client.embeddings.create(model="tei", input=INPUTS, **options)
    np.testing.assert_array_equal(
        np.float32([item.embedding for item in response.data]),
        embed_texts(url, INPUTS, dimensions=options.get("dimensions")),
    )
    token_count = sum(map(len, post_json(f"{url}/tokenize", inputs=INPUTS)))
    assert (response.model, response.usage.total_tokens) == (MODEL, token_count)


@pytest.mark.parametrize("add_special_tokens", [True, False])
@pytest.mark.parametrize("prompt_name", [None, "query", "document"])
def test_tokenize_matches_tokenizers(models, url, embedder, prompt_name, add_special_tokens):
    reference = Tokenizer.from_file(str(models.get_bundle(MODEL, "int8") / "tokenizer.json"))
    prefix = getattr(embedder.manifest.text_format, f"{prompt_name}_prefix", "")
    texts = [*INPUTS, " ", TEXTS["hindi"]]
    options = {"prompt_name": prompt_name, "add_special_tokens": add_special_tokens}
    response = post_json(f"{url}/tokenize", inputs=texts, **options)
    for text, actual in zip(texts, response, strict=True):
        text = prefix + text
        encoding = reference.encode(text, add_special_tokens=add_special_tokens)
        expected = [
            (token_id, token, True, None, None)
            if is_special
            else (token_id, text[i:j], False, len(text[:i].encode()), len(text[:j].encode()))
            for token_id, token, is_special, (i, j) in zip(
                encoding.ids,
                encoding.tokens,
                encoding.special_tokens_mask,
                encoding.offsets,
                strict=True,
            )
        ]
        fields = ("id", "text", "special", "start", "stop")
        assert actual == [dict(zip(fields, token, strict=True)) for token in expected]


def test_token_ids_get_vector_of_their_text(models, shape):
    url = get_url(models, shape)
    ids = [[t["id"] for t in tokens] for tokens in post_json(f"{url}/tokenize", inputs=INPUTS)]
    expected = embed_texts(url, INPUTS)
    np.testing.assert_array_equal(embed_texts(url, ids), expected)
    np.testing.assert_array_equal(embed_texts(url, ids[0]), expected[:1])
    np.testing.assert_array_equal(embed_texts(url, [INPUTS[0], ids[1]]), expected)


def test_info_and_health_describe_model(url, embedder):
    client = InferenceClient(url, token="none", provider="hf-inference")
    assert client.health_check()
    assert (
        client.get_endpoint_info().items()
        >= {
            "model_id": MODEL,
            "served_model_name": MODEL,
            "model_dtype": "int8",
            "model_type": {"embedding": {"pooling": "mean"}},
            "max_input_length": embedder.info.long_window,
            "max_client_batch_size": 2048,
            "auto_truncate": False,
        }.items()
    )
    with pytest.raises(HfHubHTTPError, match="prompt_name='title' must be query or document"):
        client.feature_extraction("x", prompt_name="title")


@pytest.mark.parametrize(
    ("path", "body", "status", "error_type", "message"),
    [
        ("/embed", {"inputs": []}, 400, "Empty", "`inputs` cannot be empty"),
        ("/embed", {"inputs": ["x", ""]}, 400, "Empty", "`inputs` cannot be empty"),
        ("/tokenize", {"inputs": ""}, 400, "Empty", "`inputs` cannot be empty"),
        ("/embed", {"inputs": ["x"] * 2049}, 413, "Validation", "batch size 2049 >"),
        ("/embed", {"inputs": "x" * 2**23}, 413, "Validation", "8,388,608 bytes"),
        ("/tokenize", {"inputs": "é" * (2**20 + 1)}, 413, "Validation", "2,097,154 bytes"),
        ("/embed", {}, 422, "Validation", "inputs: Field required"),
        ("/embed", {"inputs": [["a", "b"]]}, 422, "Validation", "inputs: expected a string"),
        ("/embed", {"inputs": [True]}, 422, "Validation", "inputs: expected a string"),
        ("/tokenize", {"inputs": [1]}, 422, "Validation", "inputs: expected a string"),
        ("/embed", {"inputs": [5, 2**70]}, 422, "Validation", "a token id must be from 0"),
        ("/embed", {"inputs": [500, 501]}, 422, "Validation", "with its special tokens"),
        ("/embed", {"inputs": "x", "dimensions": 0}, 422, "Validation", "from 1 to 128"),
        ("/embed", {"inputs": "x", "dimensions": 129}, 422, "Validation", "from 1 to 128"),
        ("/embed", {"inputs": "a\ud83d"}, 422, "Validation", "not valid Unicode"),
        ("/tokenize", {"inputs": "a\ud83d"}, 422, "Validation", "not valid Unicode"),
        ("/models/other/embed", {"inputs": "x"}, 404, "Validation", "does not serve"),
        (
            f"/models/{MODEL}:query",
            {"inputs": "x", "prompt_name": "document"},
            422,
            "Validation",
            "contradicts",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_request_gets_tei_error(url, path, body, status, error_type, message):
    response = requests.post(url + path, json=body)
    assert (response.status_code, response.json()["error_type"]) == (status, error_type)
    assert message in response.json()["error"]


def test_openai_route_has_its_own_error_format(url):
    response = requests.post(f"{url}/embeddings", json={"input": []})
    expected = {"message": "`inputs` cannot be empty", "code": 400}
    assert response.json() == expected | {"type": "Empty", "error_type": "Empty"}
    assert requests.post(f"{url}/embeddings", b"{").json()["code"] == 400


def test_pending_tokenization_is_bounded_and_released(url, monkeypatch):
    monkeypatch.setattr(tokenization, "_MAX_PENDING_BYTES", 1000)
    for inputs in ("x" * 1001, ["x"] * 4):
        response = requests.post(f"{url}/tokenize", json={"inputs": inputs})
        assert (response.status_code, response.json()["error_type"]) == (429, "Overloaded")
        assert response.headers["retry-after"] == "1"
    with requests.Session() as session:  # one connection, so that the requests never overlap
        for _ in range(3):
            assert session.post(f"{url}/tokenize", json={"inputs": "x" * 600}).ok
