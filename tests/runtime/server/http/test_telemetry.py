"""Request ids, timing headers, access lines, spans and API keys."""

import json
import logging
import re
import threading
from concurrent.futures import Future
from http.server import BaseHTTPRequestHandler, HTTPServer
from unittest.mock import create_autospec

import pytest
import requests
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from latechunk import Client, LatechunkError
from latechunk.errors import RateLimited, Unauthenticated
from latechunk.server.auth import KeyStore
from latechunk.server.tracing import export_traces
from support import wait_until

MODELS = {"latechunk": "tiny"}
BODY = {"model": "tiny", "input": "confidential"}


@pytest.fixture
def access_lines(monkeypatch):
    """The fields of the access lines that this process writes."""
    lines, logger, handler = [], logging.getLogger("latechunk.access"), logging.Handler()
    handler.emit = lambda record: lines.append(record.msg.fields)
    monkeypatch.setattr(logger, "handlers", [handler])
    logger.setLevel(logging.INFO)
    yield lines
    logger.setLevel(logging.NOTSET)


@pytest.fixture
def submit(monkeypatch):
    monkeypatch.setattr(
        Client, "submit", spy := create_autospec(Client.submit, side_effect=Client.submit)
    )
    return spy


def test_request_id_is_returned_sanitized_or_generated(start_api, submit):
    url = start_api(MODELS)
    for given, pattern in (
        ("job-7/a", "job-7/a"),
        ('a b"<\xe9>\t%s', "a_b______s"),
        ("x" * 5000, "x{128}"),
        ("", "[0-9a-f]{32}"),
        (None, "[0-9a-f]{32}"),
    ):
        for path, status in ("/missing", 404), ("/embed", 422), ("/v1/embeddings", 200):
            response = requests.post(url + path, json=BODY, headers={"X-Request-Id": given})
            assert response.status_code == status
            assert re.fullmatch(pattern, response.headers["x-request-id"])
        assert submit.call_args.args[3].request_id == response.headers["x-request-id"]


def test_server_timing_has_engine_phases(start_api):
    url = start_api(MODELS)
    header = requests.post(f"{url}/v1/embeddings", json=BODY).headers["server-timing"]
    durations = dict(metric.split(";dur=") for metric in header.split(", "))
    assert list(durations) == ["tokenize", "queue", "compute", "total"]
    assert 0 < float(durations["compute"]) < float(durations["total"])
    assert re.fullmatch(r"total;dur=[\d.]+", requests.get(f"{url}/ready").headers["server-timing"])


def test_api_logs_only_requests_that_miss_engine(start_api, access_lines, tmp_path):
    (keys_file := tmp_path / "keys.json").write_text(json.dumps({"search": {"keys": ["secret"]}}))
    url = start_api(MODELS, KeyStore(keys_file=keys_file))
    with requests.Session() as session:
        session.get(f"{url}/ready")
        session.post(f"{url}/embed", json=BODY)
        session.headers["Authorization"] = "Bearer secret"
        assert session.post(f"{url}/v1/embeddings", json=BODY).ok
        rejected_by_engine = BODY | {"input": "confidential " * 9000, "input_type": "query"}
        assert session.post(f"{url}/v1/embeddings", json=rejected_by_engine).status_code == 400
        session.post(f"{url}/v1/embeddings", json=BODY | {"window": 1})
        session.post(f"{url}/models/confidential/embed", json={"inputs": "x"})
        last_response = session.post(f"{url}/tokenize", json={"inputs": "confidential"})
    wait_until(lambda: len(access_lines) >= 4)
    names = ("key", "model", "route", "status", "http_code")
    assert [tuple(line[name] for name in names) for line in access_lines] == [
        (None, None, "/embed", "unauthenticated", 401),
        ("search", "latechunk", "/v1/embeddings", "invalid", 400),
        ("search", None, "/models/{name}/embed", "invalid", 404),
        ("search", "latechunk", "/tokenize", "ok", 200),
    ]
    assert access_lines[-1]["request_id"] == last_response.headers["x-request-id"]
    assert not re.search("confidential|secret", str(access_lines))


def test_only_health_checks_and_docs_are_public(start_api):
    url = start_api(MODELS, KeyStore("secret"))
    public_paths = ["/", "/health", "/ping", "/ready", "/models/tiny/health", "/openapi.json"]
    for path in [*public_paths, "/docs", "/docs/assets/swagger-ui.css"]:
        assert requests.get(url + path).ok
    for prefix in ("", "/models/tiny"):
        assert requests.get(f"{url}{prefix}/info").status_code == 401
        for path in ("", "/embed", "/embeddings", "/tokenize", "/health"):
            assert requests.post(url + prefix + path, json=BODY).status_code == 401
    assert requests.get(f"{url}/v1/models/health").status_code == 401
    assert "tiny" not in requests.get(f"{url}/models/other/health").text


@pytest.mark.parametrize(
    ("error", "status", "retry_after"),
    [
        (RateLimited("the key is over its limit", 2.1), 429, "3"),
        (Unauthenticated("the key was revoked"), 401, None),
        (ZeroDivisionError("confidential"), 500, None),
    ],
)
def test_client_error_sets_status_and_headers(start_api, submit, error, status, retry_after):
    url, submit.side_effect = start_api(MODELS), error
    for path in ("/v1/embeddings", "/embeddings"):
        response = requests.post(url + path, json=BODY, headers={"X-Request-Id": "a1"})
        assert (response.status_code, response.headers.get("retry-after")) == (status, retry_after)
        assert response.headers["x-request-id"] == "a1"
        assert "confidential" not in response.text


def test_model_failure_is_tei_backend_error(start_api, submit):
    (future := Future()).set_result([LatechunkError("the model returned NaN")])
    url, submit.side_effect = start_api(MODELS), [future]
    response = requests.post(f"{url}/embed", json={"inputs": "x"})
    assert (response.status_code, response.json()["error_type"]) == (424, "Backend")


def test_api_span_continues_traceparent(start_api, submit, access_lines, monkeypatch):
    spans = []

    class OtlpHandler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["content-length"]))
            for resource in ExportTraceServiceRequest.FromString(body).resource_spans:
                spans.extend(span for scope in resource.scope_spans for span in scope.spans)
            self.send_response_only(200)
            self.end_headers()

    url, trace_id, parent_id = start_api(MODELS), "ab" * 16, "cd" * 8
    with HTTPServer(("127.0.0.1", 0), OtlpHandler) as receiver:
        threading.Thread(target=receiver.handle_request, daemon=True).start()
        monkeypatch.setenv(
            "OTEL_EXPORTER_OTLP_ENDPOINT", f"http://127.0.0.1:{receiver.server_port}"
        )
        monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "600000")  # one export, at shutdown
        with export_traces(), requests.Session() as session:
            session.headers["traceparent"] = f"00-{trace_id}-{parent_id}-01"
            session.get(f"{url}/ready")
            session.post(f"{url}/v1/embeddings", json=BODY)
            session.get(f"{url}/confidential")
            wait_until(lambda: access_lines)  # it follows the end of the last span
    assert [span.name for span in spans] == ["POST /v1/embeddings", "GET"]
    assert (spans[0].trace_id.hex(), spans[0].parent_span_id.hex()) == (trace_id, parent_id)
    assert submit.call_args.args[3].traceparent == f"00-{trace_id}-{spans[0].span_id.hex()}-01"
    assert "confidential" not in str(spans)
