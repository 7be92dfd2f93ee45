"""Malformed and oversized gRPC requests, on a real Triton."""

import json
import subprocess

import grpc
import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from tritonclient.grpc import service_pb2, service_pb2_grpc
from tritonclient.utils import InferenceServerException

from latechunk import Client
from latechunk.core.vectors import normalize_vectors
from latechunk.text.chunking import split_sentences
from support import (
    TEXTS,
    launch_server,
    read_metrics,
    read_metrics_page,
    send_raw_request,
    wait_until,
)

SIZES = st.sampled_from([-1, 0, 1, 4, 32, 2**31, 2**32, 2**59, 2**61, 2**62, 2**63 - 1])
INPUTS = st.tuples(
    st.sampled_from([("texts", "BYTES"), ("layout", "UINT8"), ("layout", "INT64")]),
    st.lists(SIZES, min_size=1, max_size=1) | st.lists(SIZES, max_size=2),
    st.sampled_from([b"", bytes(4), bytes(32), b"\xff" * 4]) | st.binary(max_size=40),
)
ONE_TEXT = ("texts", "BYTES"), [1], b"\1\0\0\0a"
PARAMETERS = st.dictionaries(
    st.sampled_from(["dimensions", "window", "chunk_size", "max_chunks", "packed", "ticket", "é"]),
    SIZES.map(lambda value: {"int64_param": value})
    | st.sampled_from(["", "64", '"\0\\', "é" * 20_000]).map(lambda value: {"string_param": value})
    | st.booleans().map(lambda value: {"bool_param": value})
    | st.floats().map(lambda value: {"double_param": value}),
    max_size=2,
)


@pytest.fixture(scope="module")
def server(models):
    return models.get_server("modernbert-tiny", "int8")


@pytest.fixture(scope="module")
def send_request(server):
    """Send inputs that tritonclient would not, and return the gRPC status and its message."""

    def send_unvalidated_request(inputs, parameters=None):
        parameters = {"task": {"string_param": "documents"}} | (parameters or {})
        request = service_pb2.ModelInferRequest(model_name="latechunk", parameters=parameters)
        for (name, datatype), shape, data in inputs:
            request.inputs.add(name=name, datatype=datatype, shape=shape)
            request.raw_input_contents.append(data)
        try:
            service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelInfer(request, timeout=30)
        except grpc.RpcError as error:
            return error.code().name, error.details()
        return "OK", ""

    with grpc.insecure_channel(server.address, [("grpc.enable_http_proxy", 0)]) as channel:
        yield send_unvalidated_request


@given(st.lists(INPUTS, max_size=2) | INPUTS.map(lambda tensor: [ONE_TEXT, tensor]))
@example([(("layout", "INT64"), [2**61, 4], b"")])
@example([(("layout", "UINT8"), [2**63 - 1], b"")])
@example([(("texts", "BYTES"), [2**62], b"")])
@example([(("probe", "UINT8"), [10], bytes(10))])
def test_server_survives_any_input_shape(send_request, inputs):
    status, message = send_request(inputs)
    assert status in ("OK", "INVALID_ARGUMENT"), message
    assert send_request([ONE_TEXT]) == ("OK", "")


@given(PARAMETERS)
def test_server_survives_any_parameter(send_request, parameters):
    status, message = send_request([ONE_TEXT], parameters)
    assert status in ("OK", "INVALID_ARGUMENT"), message
    assert send_request([ONE_TEXT]) == ("OK", "")


def test_proxy_rejects_oversized_request(send_request):
    for inputs, parameters, expected in (
        ([(("texts", "BYTES"), [2**20 + 1], bytes(2**22 + 4))], {}, "limit of 1,048,576 texts"),
        ([ONE_TEXT], {"fingerprint": {"string_param": "f" * 2**16}}, "limit of 65,536 characters"),
    ):
        status, message = send_request(inputs, parameters)
        assert status == "INVALID_ARGUMENT"
        assert expected in message


def test_parameter_of_wrong_type_is_rejected(server):
    with pytest.raises(InferenceServerException, match="packed='false' must be bool"):
        send_raw_request(server, [b"a"], task="queries", packed="false")


@pytest.mark.parametrize("task", ["documents", "queries"])
def test_invalid_utf8_fails_only_its_input(server, task):
    result = send_raw_request(server, [b"First.", b"a\xed\xa0\xbd", b"Last."], task=task)
    assert result.as_numpy("errors").tolist() == [b"", b"text 1 is not UTF-8 at byte 1", b""]
    expected = send_raw_request(server, [b"First.", b"Last."], task=task).as_numpy(
        "vectors_float32"
    )
    np.testing.assert_array_equal(result.as_numpy("vectors_float32"), expected)


def test_overlong_query_fails_only_its_input(server):
    result = send_raw_request(server, [b"a b " * 1_000_000, b"Who pays?"], task="queries")
    too_long, valid = result.as_numpy("errors")
    assert b"query length 4,000,000 exceeds the limit of 262,144" in too_long
    assert (valid, len(result.as_numpy("vectors_float32"))) == (b"", 1)


def test_overlong_context_is_rejected(server):
    result = send_raw_request(server, [b"a " * 200_000, b"Own."], [[1, 1, 0, 1]], task="documents")
    assert b"the context has 400,001 characters" in result.as_numpy("errors")[0]


@pytest.mark.parametrize("is_raw", [pytest.param(True, marks=pytest.mark.thorough), False])
def test_server_splits_long_document_as_client_does(models, server, is_raw):
    document = TEXTS["english"] * 31 if is_raw else split_sentences(TEXTS["english"])
    texts = [document] if is_raw else document
    layout = [[0, len(texts), 0, is_raw]]
    result = send_raw_request(server, [text.encode() for text in texts], layout, task="documents")
    embedder = models.get_embedder("modernbert-tiny", "int8")
    [expected] = embedder.embed_documents([document])
    np.testing.assert_array_equal(
        normalize_vectors(result.as_numpy("vectors_float32")), expected.vectors
    )
    assert result.as_numpy("lengths").cumsum().tolist() == [end for _, end in expected.spans]
    assert result.as_numpy("parts")[:, 1:].sum(0).tolist() == [expected.tokens, expected.windows]


def test_long_text_is_not_tokenized_after_its_deadline(server):
    before = (
        read_metrics(server)["sequences", "documents"]
        + read_metrics(server)["dropped", "documents"]
    )
    with pytest.raises(InferenceServerException, match="CANCELLED"):
        send_raw_request(
            server, [TEXTS["english"].encode() * 950], task="documents", timeout=200_000
        )
    with Client(server.address) as client:
        wait_until(lambda: client.get_status().capacity.drain_seconds == 0)
    wait_until(lambda: read_metrics(server)["queued_tokens", "documents"] == 0)
    after = (
        read_metrics(server)["sequences", "documents"]
        + read_metrics(server)["dropped", "documents"]
    )
    assert after - before < 2**23 // 4 // 128 // 2  # half of the text's windows


def test_describe_returns_long_window(server):
    [info] = send_raw_request(server, [], task="describe").as_numpy("info")
    assert json.loads(info)["long_window"] == server.info.long_window > server.info.window


def test_response_larger_than_shared_memory_is_an_error(models):
    script = 'mount -t tmpfs -o size=16m tmpfs /dev/shm && exec "$@"'
    namespace = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, "sh"]
    if subprocess.run([*namespace, "true"], capture_output=True).returncode:
        pytest.skip("this user cannot mount a private /dev/shm")
    with launch_server(models.get_bundle("tiny", "int8"), namespace) as server:

        def embed_empty_chunks(count):
            result = send_raw_request(server, [b""] * count, [[0, count, 0, 0]], task="documents")
            return len(result.as_numpy("vectors_int8"))

        assert embed_empty_chunks(5000) == 5000  # 10 MB
        with pytest.raises(InferenceServerException, match=r"INVALID_ARG.*fit in .* /dev/shm"):
            embed_empty_chunks(10_000)
        assert embed_empty_chunks(5000) == 5000  # the pool's free space counts too
        wait_until(
            lambda: 'undelivered_responses_total{model="latechunk"} 1' in read_metrics_page(server)
        )
