import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from latechunk.core.context import RequestContext
from latechunk.server.tracing import export_traces, is_tracing_enabled, start_span

TRACEPARENT = "00-4bf92f3577b34da6a3ce929d0e0e4736-00f067aa0ba902b7-01"


@pytest.fixture
def exports(monkeypatch):
    """The requests that an OTLP/HTTP receiver gets, at the configured endpoint."""
    received = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["content-length"]))
            received.append((self.path, ExportTraceServiceRequest.FromString(body)))
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield received
        server.shutdown()


def test_sampled_spans_are_exported_over_http_at_exit(exports, monkeypatch):
    monkeypatch.setenv("OTEL_SERVICE_NAME", "embeddings")
    with export_traces():
        for name, flags in ("sampled", "01"), ("unsampled", "00"):
            with start_span(name, RequestContext(traceparent=TRACEPARENT[:-2] + flags)):
                pass
    [(path, request)] = exports
    [resource_spans] = request.resource_spans
    attributes = {item.key: item.value.string_value for item in resource_spans.resource.attributes}
    assert (path, attributes["service.name"]) == ("/v1/traces", "embeddings")
    assert [span.name for span in resource_spans.scope_spans[0].spans] == ["sampled"]


@pytest.mark.parametrize(
    ("variable", "value"),
    [
        ("OTEL_SDK_DISABLED", "true"),
        ("OTEL_TRACES_EXPORTER", "none"),
        ("OTEL_EXPORTER_OTLP_PROTOCOL", "http/json"),
    ],
)
def test_variable_disables_tracing(exports, monkeypatch, variable, value):
    monkeypatch.setenv(variable, value)
    with export_traces():
        assert not is_tracing_enabled()


def test_engine_and_client_do_not_import_opentelemetry_by_default():
    code = """
import sys, latechunk.server.backend.main as engine, latechunk.client.headers as headers
with engine.export_traces():
    headers.create_headers(None)
sys.exit("opentelemetry" in sys.modules)"""
    subprocess.run([sys.executable, "-c", code], check=True)
