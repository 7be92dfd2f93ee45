"""`latechunk bench --url`, against latechunk's HTTP API and a configurable fake service."""

import json
import re
import shlex
import threading
import zlib
from contextlib import ExitStack
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest

from latechunk_bench.performance.config import URL_KEY_VARIABLE
from latechunk_bench.performance.endpoint.client import EndpointClient
from latechunk_bench.performance.endpoint.connection import Connection
from latechunk_bench.performance.results import BenchmarkResults
from latechunk_cli import main
from latechunk_cli.app import parse_command

API_KEY = "sk/endpoint-secret"
TEI_INFO = {
    "model_id": "org/model",
    "max_client_batch_size": 7,
    "max_concurrent_requests": 14,
    "max_input_length": 200,
    "auto_truncate": True,
}


class FakeService(ThreadingHTTPServer):
    """Embeds a hash of the words of a text that the slice `kept_words` selects."""

    def __init__(self, info=None, models=("m",), kept_words=slice(None), usage="embedded"):
        super().__init__(("127.0.0.1", 0), FakeHandler)
        self.info, self.models, self.kept_words, self.usage = info, models, kept_words, usage
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests = []
        self.override_response = lambda body: None

    def handle_error(self, *_):
        """A client that expects TLS resets the connection."""

    def create_response(self, path, body):
        if path == "/info" and self.info:
            return 200, self.info, {}
        if path == "/v1/models" and self.models:
            return 200, {"data": [{"id": name} for name in self.models]}, {}
        if path not in ("/embed", "/v1/embeddings"):
            return 404, {}, {}
        texts = [text.split() for text in body.get("inputs") or body["input"]]
        kept = [words[self.kept_words] for words in texts]
        if self.info and len(texts) > self.info["max_client_batch_size"]:
            return 413, {"error": "batch size error"}, {}
        if body.get("truncate") is False and kept != texts:
            return 422, {"error": "`inputs` has too many tokens"}, {}
        vectors = [[zlib.crc32(" ".join(words).encode()) % 2**24, 1] for words in kept]
        token_count = sum(map(len, kept if self.usage == "embedded" else texts))
        if path == "/embed":
            return 200, vectors, {"x-compute-tokens": token_count}
        usage = self.usage and {"prompt_tokens": token_count}
        return 200, {"data": [{"embedding": vector} for vector in vectors], "usage": usage}, {}


class FakeHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"] or 0)) or "null")
        self.server.requests.append((self.path, self.headers["Authorization"], body))
        status, content, headers = self.server.override_response(
            body
        ) or self.server.create_response(self.path.partition("?")[0], body)
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(json.dumps(content).replace("/", "\\/").encode())

    do_POST = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def start_service():
    with ExitStack() as stack:

        def start_service(**options):
            service = stack.enter_context(FakeService(**options))
            threading.Thread(target=service.serve_forever, args=[0.005]).start()
            stack.callback(service.shutdown)
            return service

        yield start_service


@pytest.fixture
def run_bench(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run_bench(url, arguments="", exit_status=0):
        common = ["--url", url, "--repeats=1", "--seconds=0.05", "--json=run.json"]
        defaults = {"--workloads": ["query"], "--concurrency": []}
        for flag, values in defaults.items():
            common += [] if flag in arguments else [flag, *values]
        assert main(["bench", *shlex.split(arguments), *common]) == exit_status
        path = tmp_path / "run.json"
        return BenchmarkResults.read(path) if path.exists() else None

    return run_bench


def get_api_url(models):
    return f"http://127.0.0.1:{models.get_server('modernbert-tiny', 'int8').ports['api']}"


def test_endpoint_and_server_share_one_report(models, run_bench, capsys, tmp_path):
    address = models.get_server("modernbert-tiny", "int8").address
    arguments = (
        f"--server {address} --workloads query 40x32 300 --concurrency 2 --rate 40 --p99 9e4"
    )
    arguments += " --corpus-tokens 1e12 --html run.html"
    results = run_bench(f"{get_api_url(models)}/v1/embeddings", arguments)
    names = ["latechunk-grpc", "endpoint"]
    assert [row.implementation for row in results.get_timed_rows()] == names * 3
    for grpc_row, endpoint_row in zip(results.rows[::2], results.rows[1::2], strict=True):
        assert grpc_row.token_count == endpoint_row.token_count
    assert [(p.implementation, p.client_count, p.rate) for p in results.load_points] == [
        *((name, 2, None) for name in names),
        *((name, None, 40) for name in names),
    ]
    assert not any(point.error_count for point in results.load_points)
    assert results.metrics["Replicas to finish in 24 hours (endpoint)"] > 0
    assert results.run.settings["latechunk-grpc"]["batch_tokens"] == 1024
    assert results.run.settings["endpoint"]["fingerprint"] == results.model["fingerprint"]
    assert datetime.fromisoformat(results.run.date) <= datetime.now(UTC)
    options = parse_command(shlex.split(results.run.command)[1:]).keywords
    assert (options["server"], options["corpus_tokens"]) == (address, 1e12)
    assert (options["workloads"], options["rate"]) == (["query", "40x32", "300"], [40])

    page = (tmp_path / "run.html").read_text().partition("</h1>")[2]
    for text in (capsys.readouterr().out, re.sub("<.*?>", "", page).strip()):
        assert re.match("latechunk-grpc on query: .* 40 requests/s with a p99 within", text)
        for expected in (results.run.date, results.run.command, "too few samples", "batch_tokens"):
            assert expected in text
        assert "documents: 40, requests: 1" in text


@pytest.mark.parametrize(
    ("path", "api"),
    [
        ("/v1", "OpenAI"),
        ("/v1/embeddings/", "OpenAI"),
        ("", "TEI"),
        ("/embed", "TEI"),
        ("/models/modernbert-tiny", "TEI"),
    ],
)
def test_client_decodes_the_server_vectors(models, path, api):
    prefix = "search_document: " * (api == "TEI")  # TEI's routes add none
    texts = [f"Text number {index}." for index in range(5)]
    client = EndpointClient(Connection(get_api_url(models) + path), None, 2)
    output = client.embed_texts([prefix + text for text in texts])
    documents = models.get_embedder("modernbert-tiny", "int8").embed_documents([[t] for t in texts])
    assert client.settings["api"] == api
    np.testing.assert_allclose(output.vectors, [d.vectors[0] for d in documents], atol=1e-6)
    assert output.token_count == sum(document.tokens for document in documents)


@pytest.mark.parametrize("path", ["", "/embed", "/v1/embeddings"])
def test_tei_limits_are_respected(start_service, run_bench, path):
    service = start_service(info=TEI_INFO, models=())
    results = run_bench(service.url + path, "--workloads short")
    batches = [body.get("inputs") or body["input"] for _, _, body in service.requests if body]
    texts = [text for batch in batches if len(batch) > 1 for text in batch]
    [row] = results.get_timed_rows()
    assert (len(texts), max(map(len, batches))) == (256, 7)
    assert max(map(len, texts)) // 4 == TEI_INFO["max_input_length"]
    assert row.token_count == sum(len(text.split()) for text in texts)
    settings = results.run.settings["endpoint"]
    assert settings["url"] == service.url + (path or "/embed")
    assert settings["parallel_requests"] == 2
    assert settings.items() >= TEI_INFO.items()


def test_batches_stay_below_the_payload_limit(start_service):
    service = start_service()
    EndpointClient(Connection(service.url), None, None).embed_texts(["é" * 200_000] * 5)
    assert sorted(len(body["input"]) for _, _, body in service.requests[-3:]) == [1, 2, 2]


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"info": TEI_INFO}, "HTTP 422"),
        ({}, "it truncates"),
        ({"usage": None}, "it truncates"),
        ({"usage": "received"}, "it truncates"),
        ({"usage": None, "kept_words": slice(-100, None)}, "it truncates"),
    ],
)
def test_truncated_workload_is_not_timed(start_service, run_bench, capsys, options, reason):
    service = start_service(**{"kept_words": slice(100)} | options)
    results = run_bench(service.url, "--workloads 64 512 --load-with 512 --concurrency 1")
    assert [row.workload for row in results.get_timed_rows()] == ["64"]
    assert results.load_points == []
    output = capsys.readouterr().out
    for action in ("not timed", "no load test"):
        assert re.search(f"Warning: endpoint on 512: {action}: .*{reason}", output)
    assert ("reports no token counts" in output) == (service.usage is None)


def test_run_without_a_timed_workload_fails(start_service, run_bench, capsys):
    run_bench(start_service(kept_words=slice(9)).url, "--workloads 64", exit_status=1)
    assert "no workload was timed" in capsys.readouterr().err


def test_key_appears_in_no_output(start_service, run_bench, monkeypatch, capsys, tmp_path):
    monkeypatch.setenv(URL_KEY_VARIABLE, API_KEY + "\n")
    service = start_service(info=TEI_INFO | {"arguments": [f"--api-key={API_KEY}"]})
    service.override_response = lambda body: (
        len(str(body)) > 1000 and (500, {"error": f"Bearer {API_KEY}, token=query-secret"}, {})
    )
    arguments = "--workloads query 512 --html run.html"
    run_bench(f"{service.url}/embed?token=query-secret", arguments, exit_status=1)
    assert {authorization for _, authorization, _ in service.requests} == {f"Bearer {API_KEY}"}
    assert service.requests[-1][0] == "/embed?token=query-secret"
    for text in (*capsys.readouterr(), *(path.read_text() for path in tmp_path.iterdir())):
        assert "-secret" not in text
        assert "[redacted]" in text


def test_keys_go_to_no_other_host(start_service, run_bench, monkeypatch, capsys):
    service, other_service = start_service(), start_service()
    monkeypatch.setenv("LATECHUNK_API_KEY", "server-key")
    monkeypatch.setenv("OPENAI_API_KEY", "vendor-key")
    run_bench(service.url)
    assert {authorization for _, authorization, _ in service.requests} == {None}

    monkeypatch.setenv(URL_KEY_VARIABLE, API_KEY)
    service.override_response = lambda _: (307, {}, {"Location": f"{other_service.url}/embed"})
    run_bench(service.url + "/embed", exit_status=1)
    assert "redirects are not followed" in capsys.readouterr().err
    assert other_service.requests == []


def test_load_test_counts_status_429_as_rejected(start_service, run_bench):
    service = start_service()
    service.override_response = lambda _: len(service.requests) > 23 and (429, {}, {})
    [point] = run_bench(service.url, "--rate 60").load_points  # after 3 + 20 requests
    assert (point.request_count, point.rejected_count, point.error_count) == (3, 3, 0)


def test_compare_detects_regression_of_endpoint(start_service, run_bench, capsys, tmp_path):
    url = start_service().url
    results = run_bench(url)
    results.rows[0].seconds = [1e-9]
    results.write(tmp_path / "old.json")
    run_bench(url, "--compare old.json", exit_status=1)
    assert "regression: endpoint on query" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("url", "options", "response", "arguments", "message"),
    [
        ("{address}", {}, None, "", "--url must have the form"),
        ("http://user:pass-secret@{address}", {}, None, "", "must not contain credentials"),
        ("https://{address}", {}, None, "", "cannot reach https://127.0.0.1"),
        ("http://{address}", {"models": "ab"}, None, "", "lists 2 models: a, b"),
        ("http://{address}", {"info": TEI_INFO}, None, "--url-batch-size 8", "batch_size=7"),
        ("http://{address}/embed", {}, None, "--url-model m", "does not apply"),
        ("http://{address}", {}, (401, "wrong key: pass-secret"), "", URL_KEY_VARIABLE),
        ("http://{address}/embed", {}, (200, [[1], [2]]), "", "one finite vector for each"),
        ("http://{address}/embed", {}, (200, [[None]]), "", "one finite vector for each"),
        ("http://{address}", {}, (200, "ok"), "--url-model m", "one finite vector for each"),
    ],
)
def test_invalid_endpoint_error_names_the_cause(
    start_service, run_bench, capsys, url, options, response, arguments, message
):
    service = start_service(**options)
    service.override_response = lambda _: response and (*response, {})
    url = url.format(address=service.url.removeprefix("http://"))
    assert run_bench(url, arguments, exit_status=1) is None
    error = capsys.readouterr().err
    assert message in error
    assert "pass-secret" not in error
