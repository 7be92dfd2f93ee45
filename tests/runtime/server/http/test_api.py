"""The HTTP API, through the vendors' own clients."""

import base64
import json
import re
import socket

import numpy as np
import openai
import perplexity
import pytest
import requests
import voyageai

from latechunk import Client
from latechunk.server.config import ServerConfig
from latechunk.server.repository import deploy_bundle
from support import TEXTS, read_metrics, start_server, submit_texts, wait_until, wait_until_idle

DOCUMENTS = [["The bakery rents 14 Quay Street.", "It pays $4,250."], ["Café 中 😀", "", "\0"]]
SINGLE_CHUNK_TEXTS = ["Who pays? And when?", "Wer zahlt?"]


@pytest.fixture
def url(models):
    return f"http://127.0.0.1:{models.get_server('tiny', 'int8').ports['api']}"


@pytest.fixture
def embedder(models):
    return models.get_embedder("tiny", "int8")


@pytest.fixture
def clients(url):
    return {
        "openai": openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0),
        "perplexity": perplexity.Perplexity(base_url=url, api_key="none", max_retries=0),
        "voyage": voyageai.Client(base_url=f"{url}/v1", api_key="none"),
    }


def embed_single_chunks(embedder, **options):
    results = embedder.embed_documents([[text] for text in SINGLE_CHUNK_TEXTS], **options)
    return np.concatenate([r.vectors for r in results]), sum(r.tokens for r in results)


def decode_embeddings(items, dtype):
    return np.array([np.frombuffer(base64.b64decode(item.embedding), dtype) for item in items])


@pytest.mark.parametrize("options", [{}, {"encoding_format": "float"}, {"dimensions": 1024}])
def test_openai_client_matches_embedder(clients, embedder, options):
    response = clients["openai"].embeddings.create(
        model="tiny", input=SINGLE_CHUNK_TEXTS, **options
    )
    vectors, tokens = embed_single_chunks(embedder, dimensions=options.get("dimensions"))
    np.testing.assert_array_equal(np.float32([d.embedding for d in response.data]), vectors)
    assert [item.index for item in response.data] == [0, 1]
    assert (response.usage.prompt_tokens, response.usage.total_tokens) == (tokens, tokens)


def test_openai_client_embeds_queries_and_lists_models(clients, embedder):
    client, query = clients["openai"], {"input_type": "query"}
    [item] = client.embeddings.create(model="tiny", input="Who pays?", extra_body=query).data
    np.testing.assert_array_equal([item.embedding], embedder.embed_queries(["Who pays?"]))
    assert [model.id for model in client.models.list()][:2] == ["tiny", "pplx-embed-context-v1-4b"]
    assert client.models.retrieve("voyage-context-3").fingerprint == embedder.info.fingerprint


@pytest.mark.parametrize(
    ("options", "dtype", "element_dtype"),
    [
        ({}, "int8", np.int8),
        ({"encoding_format": "base64_int8", "dimensions": 1024}, "int8", np.int8),
        ({"encoding_format": "base64_binary"}, "binary", np.uint8),
    ],
)
def test_perplexity_client_matches_embedder(clients, embedder, options, dtype, element_dtype):
    client, embed_kwargs = (
        clients["perplexity"],
        {"dtype": dtype, "dimensions": options.get("dimensions")},
    )
    response = client.contextualized_embeddings.create(
        model="pplx-embed-context-v1-4b", input=DOCUMENTS, **options
    )
    expected = embedder.embed_documents(DOCUMENTS, **embed_kwargs)
    for item, document in zip(response.data, expected, strict=True):
        np.testing.assert_array_equal(decode_embeddings(item.data, element_dtype), document.vectors)
    assert response.usage.total_tokens == sum(document.tokens for document in expected)
    flat = client.embeddings.create(model="pplx-embed-v1-4b", input=SINGLE_CHUNK_TEXTS, **options)
    np.testing.assert_array_equal(
        decode_embeddings(flat.data, element_dtype),
        embed_single_chunks(embedder, **embed_kwargs)[0],
    )


def test_embeddings_route_accepts_chunk_lists(url, embedder):
    body = {"model": "tiny", "input": DOCUMENTS, "input_type": "document"}
    data = requests.post(f"{url}/v1/embeddings", json=body).json()["data"]
    for item, document in zip(data, embedder.embed_documents(DOCUMENTS), strict=True):
        np.testing.assert_array_equal(
            np.float32([c["embedding"] for c in item["data"]]), document.vectors
        )


@pytest.mark.parametrize(
    ("output", "dtype", "offset"),
    [
        (None, "float32", 0),
        ("int8", "int8", 0),
        ("uint8", "int8", 128),
        ("ubinary", "binary", 0),
        ("binary", "binary", -128),
    ],
)
def test_voyage_client_matches_embedder(clients, embedder, output, dtype, offset):
    client, options = clients["voyage"], {"output_dtype": output, "output_dimension": 1024}
    response = client.contextualized_embed(DOCUMENTS, "voyage-context-3", "document", **options)
    expected = embedder.embed_documents(DOCUMENTS, dtype=dtype, dimensions=1024)
    for result, document in zip(response.results, expected, strict=True):
        np.testing.assert_array_equal(result.embeddings, document.vectors.astype(float) + offset)
    assert response.total_tokens == sum(document.tokens for document in expected)

    queries = (
        embedder.embed_queries(SINGLE_CHUNK_TEXTS, dtype=dtype, dimensions=1024).astype(float)
        + offset
    )
    nested = client.contextualized_embed(SINGLE_CHUNK_TEXTS, "tiny", "query", **options)
    np.testing.assert_array_equal([result.embeddings[0] for result in nested.results], queries)
    flat = client.embed(SINGLE_CHUNK_TEXTS, "tiny", "query", **options)
    np.testing.assert_array_equal(flat.embeddings, queries)


def test_voyage_auto_chunking_matches_embedder(clients, embedder):
    text = TEXTS["spanish"]
    [result] = (
        clients["voyage"]
        .contextualized_embed([text], "tiny", "document", enable_auto_chunking=True, chunk_size=64)
        .results
    )
    [expected] = embedder.embed_documents([text], chunk_size=64)
    assert result.chunk_texts == [text[start:end] for start, end in expected.spans]
    np.testing.assert_array_equal(result.embeddings, expected.vectors)


@pytest.mark.parametrize("chunk_size", ["sentence", "paragraph", 16])
def test_chunking_and_offsets_match_embedder(url, embedder, chunk_size):
    text = "Café 😀 opens. It closes.\n\n" + TEXTS["chinese"][:100]
    options = {"chunk_size": chunk_size, "window": 64}
    body = {"model": "tiny", "input": text, "enable_auto_chunking": True, "return_offsets": True}
    [item] = requests.post(f"{url}/v1/embeddings", json=body | options).json()["data"]
    [expected] = embedder.embed_documents([text], **options)
    assert [(chunk["start"], chunk["end"]) for chunk in item["data"]] == expected.spans
    np.testing.assert_array_equal(
        np.float32([chunk["embedding"] for chunk in item["data"]]), expected.vectors
    )


def test_offsets_of_given_chunks_are_returned_only_on_request(url):
    body = {"model": "tiny", "input": [["Café 😀", "", "End."]]}
    [item] = requests.post(f"{url}/v1/embeddings", json=body).json()["data"]
    assert [list(chunk) for chunk in item["data"]] == [["object", "index", "embedding"]] * 3
    body["return_offsets"] = True
    [item] = requests.post(f"{url}/v1/embeddings", json=body).json()["data"]
    assert [(chunk["start"], chunk["end"]) for chunk in item["data"]] == [(0, 6), (6, 6), (6, 10)]


def test_vendor_clients_raise_their_error_types(clients):
    with pytest.raises(openai.NotFoundError, match="does not serve the model 'text-embedding-3"):
        clients["openai"].embeddings.create(model="text-embedding-3-small", input="x")
    with pytest.raises(openai.BadRequestError, match="Token ids are not supported") as error:
        clients["openai"].embeddings.create(model="tiny", input=[[1, 2]])
    assert error.value.type == "invalid_request_error"
    with pytest.raises(perplexity.BadRequestError, match="dimensions=128 is not supported"):
        clients["perplexity"].embeddings.create(model="pplx-embed-v1-4b", input="x", dimensions=128)
    with pytest.raises(voyageai.error.InvalidRequestError, match="a query is one text"):
        clients["voyage"].contextualized_embed([["a", "b"]], "tiny", "query")


@pytest.mark.parametrize(
    ("body", "status", "message"),
    [
        ({"input": ["fine", "a\ud83d"]}, 400, "document 1: chunk 0 is not valid Unicode"),
        ({"input": ["x", "the " * 9000], "input_type": "query"}, 400, "query 1: it has 9,0"),
        ({"input": ["text", ["list"]]}, 400, "input: expected a string"),
        ({"input": "x", "input_typ": "query"}, 400, "input_typ: Extra inputs"),
        ({"input": "x", "model": "\ud83d"}, 404, "does not serve"),
        ({}, 400, "exactly one of input and inputs"),
        ({"input": ["x"] * 2049}, 413, "2,049 inputs, and the limit is 2,048"),
        ({"input": [["x"] * 16_385]}, 413, "16,385 chunks"),
        (
            {"input": "中" * 16_385, "enable_auto_chunking": True, "chunk_size": 1},
            413,
            "16,385 chunks, and the limit is 16,384",
        ),
        ({"input": "x" * 2**23}, 413, "exceeds the limit of 8,388,608 bytes"),
        ({"input": "x"} | dict.fromkeys(map(str, range(600_000)), 0), 400, "than 1,024 fields"),
        ({"input": [[]] * 300_000}, 413, "more than 262,144 values"),
        ({"input": "x", "chunk_size": "word"}, 400, "chunk_size: expected sentence, paragraph"),
        ({"input": "x", "window": 8}, 400, "window=8 must be"),
        ({"input": "x", "model": "tiny:query", "input_type": "document"}, 400, "contradicts"),
        ({"input": ["a" * 300_000], "input_type": "query"}, 400, "query 0: query length 300,000"),
        (b"{", 400, "JSON decode error"),
        (b"[" * 100_000, 400, "parsing the body"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_request_error_names_cause(url, body, status, message):
    data = body if isinstance(body, bytes) else json.dumps({"model": "tiny"} | body)
    response = requests.post(
        f"{url}/v1/embeddings", data, headers={"content-type": "application/json"}
    )
    assert response.status_code == status
    assert message in response.json()["detail"] == response.json()["error"]["message"]


def test_wrong_method_error_has_allow_header(url):
    response = requests.get(f"{url}/v1/embeddings")
    assert (response.status_code, response.headers["allow"]) == (405, "POST")


def test_empty_input_is_accepted(url):
    for texts, rows in ([], []), ([""], [[0] * 2048]):
        body = requests.post(f"{url}/v1/embeddings", json={"model": "tiny", "input": texts}).json()
        assert [item["embedding"] for item in body["data"]] == rows


def test_api_serves_schema_docs_and_readiness(url):
    paths = requests.get(f"{url}/openapi.json").json()["paths"]
    assert {"/v1/contextualizedembeddings", "/v1/embeddings", "/v1/models"} < set(paths)
    page = requests.get(f"{url}/docs").text
    assert "//" not in page and '"validatorUrl": null' in page
    asset_paths = re.findall(r'(?:src|href)="(.*?)"', page)
    assert [requests.get(url + path).status_code for path in asset_paths] == [200] * 3
    assert requests.get(f"{url}/ready").json() == {"ready": True}


def test_disconnect_cancels_request(models):
    server = models.get_server("tiny", "int8")
    wait_until_idle(server)
    before = read_metrics(server)["dropped", "documents"]
    body = json.dumps({"model": "tiny", "input": [TEXTS["english"]] * 200}).encode()
    request_head = (
        "POST /v1/embeddings HTTP/1.1\r\nhost: here\r\ncontent-type: application/json\r\n"
    )
    with socket.create_connection(("127.0.0.1", server.ports["api"])) as connection:
        connection.sendall(f"{request_head}content-length: {len(body)}\r\n\r\n".encode() + body)
        wait_until(lambda: read_metrics(server)["queued_tokens", "documents"] > 0)
    wait_until(lambda: read_metrics(server)["dropped", "documents"] > before + 100)


def test_api_returns_503_when_queue_is_full_or_backend_dies(models):
    bundle, config = models.get_bundle("tiny", "int8"), ServerConfig(queue_seconds=0.01)
    with (
        start_server(bundle, api_port=0, config=config) as server,
        Client(server.address) as client,
    ):
        url, body = f"http://127.0.0.1:{server.ports['api']}", {"model": "tiny", "input": "x"}
        submit_texts(client, [TEXTS["english"]] * 200)
        wait_until(lambda: read_metrics(server)["queued_tokens", "documents"] > 0)
        response = requests.post(f"{url}/v1/embeddings", json=body)
        assert (response.status_code, response.headers["retry-after"]) == (503, "1")
        assert "overloaded" in response.json()["detail"]
        response = requests.post(f"{url}/embed", json={"inputs": ["x", "y"]})
        assert (response.status_code, response.json()["error_type"]) == (429, "Overloaded")
        assert requests.get(f"{url}/ready").ok and requests.get(f"{url}/health").ok
        server.processes[1].kill()
        assert requests.get(f"{url}/ready").status_code == 503
        assert requests.get(f"{url}/health").json()["error_type"] == "Unhealthy"
        server.processes[0].kill()


@pytest.mark.parametrize("headers", [{}, {"content-type": "application/x-www-form-urlencoded"}])
def test_content_type_is_required_only_from_browsers(url, headers):
    body = json.dumps({"model": "tiny", "input": "x"})
    assert len(requests.post(f"{url}/v1/embeddings", body, headers=headers).json()["data"]) == 1
    response = requests.post(f"{url}/v1/embeddings", body, headers=headers | {"origin": "null"})
    assert response.status_code == 400
    assert "must have Content-Type: application/json" in response.json()["detail"]


def test_json_punctuation_inside_strings_is_not_counted(clients):
    texts = ["\\", '":' * 1100, ":" * 1100]
    assert len(clients["openai"].embeddings.create(model="tiny", input=texts).data) == 3


def test_window_is_applied_and_reported(clients, embedder):
    chunks = TEXTS["english"][:1500].split(". ")
    response = clients["perplexity"].contextualized_embeddings.create(
        model="pplx-embed-context-v1-4b", input=[chunks], extra_body={"window": 64}
    )
    [expected] = embedder.embed_documents([chunks], window=64, dtype="int8")
    assert expected.windows > 1
    np.testing.assert_array_equal(
        decode_embeddings(response.data[0].data, np.int8), expected.vectors
    )
    card = clients["openai"].models.retrieve("tiny")
    assert (response.window, card.window) == (64, embedder.info.window)
    for actual in (response, card):
        assert (actual.precision, actual.revision) == ("int8", embedder.manifest.revision)
        assert actual.fingerprint == embedder.info.fingerprint


def test_model_suffix_selects_input_type(clients, embedder):
    embed = clients["openai"].embeddings.create
    for suffix, expected in (
        ("query", embedder.embed_queries(SINGLE_CHUNK_TEXTS)),
        ("document", embed_single_chunks(embedder)[0]),
    ):
        response = embed(model=f"tiny:{suffix}", input=SINGLE_CHUNK_TEXTS)
        assert response.input_type == suffix
        np.testing.assert_array_equal([item.embedding for item in response.data], expected)


def test_query_server_defaults_to_queries(models, embedder, tmp_path):
    deploy_bundle(models.get_bundle("tiny", "int8"), tmp_path, ServerConfig(queries_only=True))
    with start_server(tmp_path, api_port=0) as server:
        url = f"http://127.0.0.1:{server.ports['api']}/v1"
        embed = openai.OpenAI(base_url=url, api_key="none").embeddings.create
        [item] = embed(model="tiny", input="Who pays?").data
        np.testing.assert_array_equal([item.embedding], embedder.embed_queries(["Who pays?"]))
        with pytest.raises(openai.BadRequestError, match="takes only queries"):
            embed(model="tiny:document", input="It pays.")


def test_voyage_adapter_request_gets_one_vector_per_text(models):
    """LangChain's and LiteLLM's adapters send these options, and flatten the response."""
    embedder, server = (
        load("modernbert-tiny", "int8") for load in (models.get_embedder, models.get_server)
    )
    client = voyageai.Client(base_url=f"http://127.0.0.1:{server.ports['api']}/v1", api_key="none")
    texts = ["First. Second.", "", " ", TEXTS["english"] * 4]
    expected = embedder.embed_documents([[text] for text in texts])
    assert embedder.info.max_window < expected[-1].tokens < 32_000
    response = client.contextualized_embed(
        texts, "voyage-context-3", "document", enable_auto_chunking=True, chunk_size=32_000
    )
    np.testing.assert_array_equal(
        [vector for result in response.results for vector in result.embeddings],
        np.concatenate([document.vectors for document in expected]),
    )


def test_request_within_documented_limits_is_accepted_at_small_window(models, monkeypatch):
    """Each chunk fills a section, so the request has more sections than gRPC accepts."""
    url = f"http://127.0.0.1:{models.get_server('modernbert-tiny', 'int8').ports['api']}"
    documents = [["", "", "End."]] * 1400
    monkeypatch.setattr(
        "latechunk.frontend.sections._CHARACTERS_PER_WINDOW_TOKEN", 0
    )  # in this process
    body = {"model": "modernbert-tiny", "input": documents, "window": 16}
    response = requests.post(f"{url}/v1/embeddings", json=body)
    assert [len(item["data"]) for item in response.json()["data"]] == [3] * 1400


def test_auto_chunking_limit_counts_real_chunks(url, embedder, monkeypatch):
    text = TEXTS["english"][:600]
    chunk_count = len(embedder.embed_documents([text], chunk_size=2)[0].vectors)
    body = {"model": "tiny", "input": text, "enable_auto_chunking": True, "chunk_size": 2}
    for limit, status in (chunk_count, 200), (chunk_count - 1, 413):
        monkeypatch.setattr("latechunk.server.http.schemas.MAX_CHUNKS", limit)
        assert requests.post(f"{url}/v1/embeddings", json=body).status_code == status


def test_pending_bodies_are_bounded_and_released(url, monkeypatch):
    monkeypatch.setattr("latechunk.server.http.middleware._MAX_PENDING_BODY_BYTES", 2**21)
    for size, status in (2**22, 503), (2**20, 200), (2**20, 200):
        body = {"model": "tiny", "input": "x", "user": "u" * size}
        assert requests.post(f"{url}/v1/embeddings", json=body).status_code == status
