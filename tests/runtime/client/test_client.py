import math
import socket

import numpy as np
import pytest
import tritonclient.grpc as triton
from tritonclient.utils import InferenceServerException

from latechunk import Client, LatechunkError, Overloaded
from latechunk.server.config import ServerConfig
from latechunk.text.chunking import split_sentences
from support import (
    EDGE_CASE_DOCUMENTS,
    TEXTS,
    assert_embeddings_equal,
    send_raw_request,
    start_server,
    submit_texts,
    wait_until,
)


def get_request_count(server):
    with triton.InferenceServerClient(server.address) as client:
        return client.get_inference_statistics("latechunk").model_stats[0].inference_count


@pytest.mark.parametrize("dtype", ["float32", "int8", "binary"])
def test_vectors_are_bitwise_equal_unbatched_batched_and_over_grpc(models, shape, dtype):
    embedder, client = models.get_embedder(shape, "int8"), models.get_client(shape, "int8")
    documents = [*EDGE_CASE_DOCUMENTS.values(), [], TEXTS["korean"], TEXTS["spanish"][:500]]
    unbatched = [embedder.embed_documents([document], dtype=dtype)[0] for document in documents]
    assert_embeddings_equal(embedder.embed_documents(documents, dtype=dtype), unbatched)
    assert_embeddings_equal(client.embed_documents(documents, dtype=dtype), unbatched)
    queries = ["Who pays?", ""]
    np.testing.assert_array_equal(
        client.embed_queries(queries, dtype=dtype), embedder.embed_queries(queries, dtype=dtype)
    )


@pytest.mark.parametrize("split", [str, split_sentences])
@pytest.mark.usefixtures("short_sections")
def test_multi_request_document_matches_embedder_bitwise(models, shape, split):
    server, document = models.get_server(shape, "int8"), split(TEXTS["english"] * 6)
    client = models.get_client(shape, "int8")
    assert client.info.device == "cpu"
    initial_count = get_request_count(server)
    result = client.embed_documents([document], window=512)
    assert get_request_count(server) - initial_count > 1
    assert_embeddings_equal(
        result, models.get_embedder(shape, "int8").embed_documents([document], window=512)
    )


def test_client_receives_response_above_grpc_default_limit(models):
    [document] = models.get_client("tiny", "int8").embed_documents([["a"] * 2500], dtype="int8")
    assert document.vectors.nbytes > 4 * 2**20
    assert document.vectors.any(axis=1).all()


def test_plain_tritonclient_gets_int8_vectors(models):
    result = send_raw_request(
        models.get_server("tiny", "int8"), [b"One. Two.", b"Three."], task="documents"
    )
    expected = models.get_embedder("tiny", "int8").embed_documents(
        ["One. Two.", "Three."], dtype="int8"
    )
    vectors = np.concatenate([document.vectors for document in expected])
    np.testing.assert_array_equal(result.as_numpy("vectors_int8"), vectors, strict=True)
    assert result.as_numpy("counts")[:, 0].tolist() == [2, 1]


@pytest.mark.parametrize(
    ("texts", "parameters", "message"),
    [
        ([b"a"], {"task": "queries", "dimension": 1024}, "'dimension' is unknown"),
        ([b"a"], {}, "the parameter task"),
        ([b"a"], {"task": "queries", "dimensions": "many"}, "dimensions='many'"),
        ([b"a"], {"task": "queries", "fingerprint": "other"}, "vector space"),
        ([b"a"], {"task": "documents", "layout": [[0, 2, 0, 0]]}, "must add up"),
        ([b"a"] * 4097, {"task": "queries"}, "4,097 documents or queries, and the limit is 4,096"),
        ([bytes(2**26 + 1)], {"task": "documents"}, "bytes, and the limit is 67,108,864"),
    ],
    ids=["misspelled", "no task", "dimensions", "fingerprint", "layout", "queries", "bytes"],
)
def test_invalid_request_returns_invalid_argument(models, texts, parameters, message):
    with pytest.raises(InferenceServerException, match=f"INVALID_ARGUMENT.*{message}"):
        send_raw_request(models.get_server("tiny", "int8"), texts, **parameters)


def test_chunk_limit_applies_to_whole_request(models):
    layout = [[0, 1, 0, 0], [0, 2**18, 0, 0]]
    result = send_raw_request(
        models.get_server("tiny", "int8"), [b""] * (2**18 + 1), layout, task="documents"
    )
    first_error, second_error = result.as_numpy("errors")
    assert not first_error
    assert b"262,145 chunks, and the limit is 262,144" in second_error


def test_client_splits_inputs_above_section_limit(models):
    documents = models.get_client("tiny", "int8").embed_documents([[""]] * 5000, dtype="binary")
    assert [len(document.vectors) for document in documents] == [1] * 5000


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"address": "http://localhost:8001"}, "is not HOST:PORT"),
        ({"address": []}, "at least one address"),
        ({"api_key": "a\r\nx-admin: yes"}, "printable ASCII, on one line"),
        ({"timeout": 0}, "timeout=0 must be greater than 0"),
        ({"retry_seconds": -1}, "retry_seconds=-1 must be at least 0"),
    ],
)
def test_client_rejects_invalid_arguments(arguments, message):
    with pytest.raises(LatechunkError, match=message):
        Client(**arguments)


def test_client_reports_refused_connection():
    with socket.socket() as bound_socket:
        bound_socket.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{bound_socket.getsockname()[1]}"
        with pytest.raises(LatechunkError, match=f"no latechunk server is available at {address}"):
            Client(address).embed_queries(["anyone?"])


def test_client_ignores_http_proxy(models, monkeypatch):
    address = models.get_server("tiny", "int8").address
    with socket.socket() as proxy_socket:
        proxy_socket.bind(("127.0.0.1", 0))
        monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{proxy_socket.getsockname()[1]}")
        for name in ("no_proxy", "no_grpc_proxy"):
            monkeypatch.delenv(name, raising=False)
        assert Client(address).embed_queries(["direct?"]).shape == (1, 2048)


def test_client_times_out_on_unresponsive_server():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        client = Client(f"127.0.0.1:{listener.getsockname()[1]}", timeout=0.3)
        with pytest.raises(LatechunkError, match="did not respond before the timeout"):
            client.embed_queries(["anyone?"])


@pytest.mark.parametrize("timeout", [1e10, 2**63 - 1, math.inf])
def test_client_accepts_very_large_timeout(models, timeout):
    with Client(models.get_server("tiny", "int8").address, timeout=timeout) as client:
        assert client.embed_queries(["Who pays?"]).shape == (1, 2048)


def test_client_raises_overloaded_when_queue_is_full(models):
    bundle, config = models.get_bundle("tiny", "int8"), ServerConfig(queue_seconds=0.001)
    with (
        start_server(bundle, config=config) as server,
        Client(server.address, retry_seconds=0) as client,
    ):
        backlog = submit_texts(client, [TEXTS["english"]] * 400)
        wait_until(lambda: client.get_status().capacity.drain_seconds > 0.1)
        with pytest.raises(Overloaded, match="overloaded: ") as raised:
            list(client.stream(["Rejected."], on_error="yield"))
        assert raised.value.input_index is None
        assert backlog.cancel()


def test_stream_raises_when_only_server_dies(models):
    bundle = models.get_bundle("tiny", "int8")
    with start_server(bundle) as server, Client(server.address, retry_seconds=0.2) as client:
        stream = client.stream([TEXTS["english"]] * 50)
        next(stream)
        server.processes[0].kill()
        with pytest.raises(LatechunkError, match="no latechunk server is available"):
            list(stream)
