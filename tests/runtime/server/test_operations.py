"""One `latechunk serve` with two models, named keys, JSON logs and traces, and real receivers.

The model `latechunk` has the proxy of an earlier release, and `search` has been rolled back.
"""

import asyncio
import json
import os
import re
import shutil
import subprocess
import sys
import tarfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from itertools import count
from types import SimpleNamespace

import grpc
import numpy as np
import psutil
import pytest
import requests
import tritonclient.grpc as triton
import yaml
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc
from opentelemetry.sdk.trace import TracerProvider

from latechunk import AsyncClient, Client, Index, RateLimited, Unauthenticated, Unavailable
from latechunk.core.context import RequestContext
from latechunk.core.requests import Section
from latechunk_cli import main
from support import ROOT, read_metrics_page, send_raw_request, wait_until

SHAPES = {"latechunk": "modernbert-tiny", "search": "tiny"}
TEXT = "A confidential lease."
DEFAULT_KEY, APP_KEY, LIMITED_KEY = "secret-default", "secret-app", "secret-limited"
KEYS = {"app": {"keys": [APP_KEY]}, "limited": {"keys": [LIMITED_KEY], "tokens_per_minute": 60}}
APP_HEADERS = {"authorization": f"Bearer {APP_KEY}"}


class TraceReceiver(trace_service_pb2_grpc.TraceServiceServicer):
    def __init__(self):
        self.exports = []

    def Export(self, request, context):
        self.exports.append(request)
        return trace_service_pb2.ExportTraceServiceResponse()

    def find_spans(self, trace_id):
        resources = [item for export in self.exports.copy() for item in export.resource_spans]
        spans = (span for item in resources for scope in item.scope_spans for span in scope.spans)
        return {span.name: span for span in spans if span.trace_id.hex() == trace_id}


class SecretVolume:
    """Updates `path` as the kubelet does, by replacing the symlink of a parent directory."""

    def __init__(self, directory):
        self._directory, self._versions = directory, count()
        self.path = directory / "keys.json"
        self.write_keys(KEYS)
        self.path.symlink_to("..data/keys.json")

    def write_keys(self, keys):
        (version := self._directory / f"..{next(self._versions)}").mkdir()
        (version / "keys.json").write_text(json.dumps(keys))
        (self._directory / "..data_tmp").symlink_to(version.name)
        (self._directory / "..data_tmp").replace(self._directory / "..data")


@contextmanager
def run_process(command, **options):
    with subprocess.Popen(command, text=True, **options) as process:
        try:
            yield process
        finally:
            process.terminate()


def write_repository(models, repository):
    with tarfile.open(ROOT / "tests/released/proxy-protocol-2.tar.xz") as archive:
        archive.extractall(repository, filter="data")
    bundles = {name: models.get_bundle(shape, "int8") for name, shape in SHAPES.items()}
    shutil.copytree(bundles["latechunk"], repository / "latechunk/1/bundle")
    (repository / "ranker/1").mkdir(parents=True)
    (repository / "ranker/config.pbtxt").write_text('backend: "not-installed"')
    for bundle, version in (bundles["latechunk"], "2"), (bundles["search"], "1"):
        flags = ["-o", str(repository), "--name", "search", "--version", version]
        assert main(["deploy", str(bundle), *flags]) == 0


def start_prometheus(stack, directory, metrics_port):
    target = {"targets": [f"127.0.0.1:{metrics_port}"], "labels": {"namespace": "a", "pod": "b"}}
    config = {
        "global": {"scrape_interval": "500ms", "evaluation_interval": "1s"},
        "rule_files": [str(ROOT / "deploy/chart/alerts.yaml")],
        "scrape_configs": [{"job_name": "latechunk", "static_configs": [target]}],
    }
    (directory / "prometheus.yml").write_text(yaml.safe_dump(config))
    command = ["prometheus", "--config.file=prometheus.yml", "--web.listen-address=127.0.0.1:0"]
    command.append("--storage.tsdb.path=data")
    return stack.enter_context(run_process(command, cwd=directory, stderr=subprocess.DEVNULL))


@pytest.fixture(scope="module")
def server(models, tmp_path_factory):
    directory, receiver = tmp_path_factory.mktemp("operations"), TraceReceiver()
    write_repository(models, directory / "repository")
    secret, log_path = SecretVolume(tmp_path_factory.mktemp("secret")), directory / "log"
    with ExitStack() as stack:
        collector = grpc.server(stack.enter_context(ThreadPoolExecutor(1)))
        trace_service_pb2_grpc.add_TraceServiceServicer_to_server(receiver, collector)
        collector_port = collector.add_insecure_port("127.0.0.1:0")
        collector.start()
        stack.callback(collector.stop, 0)
        environment = os.environ | {
            "LATECHUNK_API_KEY": DEFAULT_KEY,
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{collector_port}",
            "OTEL_EXPORTER_OTLP_PROTOCOL": "grpc",
            "OTEL_BSP_SCHEDULE_DELAY": "100",
        }
        command = [sys.executable, "-m", "latechunk", "serve", directory / "repository"]
        command += [f"--{name}-port=0" for name in ("grpc", "metrics", "api")]
        command += ["--api-keys-file", secret.path, "--log-format=json", "--alias=lookup=search"]
        log_file = stack.enter_context(log_path.open("w"))
        process = stack.enter_context(
            run_process(command, env=environment, stdout=subprocess.PIPE, stderr=log_file)
        )
        pattern = r"gRPC at (\S+), the API on port (\d+), metrics on port (\d+)"
        match = re.search(pattern, process.stdout.readline())
        assert match, log_path.read_text()
        yield SimpleNamespace(
            process=process,
            address=match[1],
            url=f"http://127.0.0.1:{match[2]}",
            ports={"metrics": int(match[3])},
            secret=secret,
            log_path=log_path,
            receiver=receiver,
            prometheus=shutil.which("prometheus") and start_prometheus(stack, directory, match[3]),
        )


@pytest.fixture(scope="module")
def clients(server):
    with ExitStack() as stack:
        yield {
            name: stack.enter_context(Client(server.address, model=name, api_key=APP_KEY))
            for name in SHAPES
        }


def find_events(server, **fields):
    """Every complete line must be JSON."""
    events = map(json.loads, server.log_path.read_text().split("\n")[:-1])
    return [event for event in events if fields.items() <= event.items()]


def wait_for_event(server, **fields):
    wait_until(lambda: find_events(server, **fields), timeout=20)
    [event] = find_events(server, **fields)
    return event


def post_text(server, model="search", key=APP_KEY, text=TEXT, **headers):
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    return requests.post(
        f"{server.url}/v1/embeddings",
        json={"model": model, "input": text},
        headers=headers | {"authorization": f"Bearer {key}"},
    )


def send_triton_request(server, request_id="", **parameters):
    texts = triton.InferInput("texts", [1], "BYTES").set_data_from_numpy(np.array([TEXT], object))
    with triton.InferenceServerClient(server.address) as client:
        return client.infer(
            "search", [texts], request_id=request_id, parameters=parameters, headers=APP_HEADERS
        )


def read_samples(server, label=""):
    lines = read_metrics_page(server).splitlines()
    samples = (line.rsplit(" ", 1) for line in lines if line.startswith("latechunk_"))
    return {series: float(value) for series, value in samples if label in series}


@pytest.mark.parametrize("name", SHAPES)
def test_each_model_returns_the_vectors_of_its_served_version(models, server, clients, name):
    embedder = models.get_embedder(SHAPES[name], "int8")
    np.testing.assert_array_equal(
        clients[name].embed_queries([TEXT]), embedder.embed_queries([TEXT])
    )
    http_name = {"search": "lookup"}.get(name, name)
    assert post_text(server, http_name).json()["fingerprint"] == embedder.info.fingerprint


def test_async_client_selects_model(server, clients):
    async def fetch_info():
        async with AsyncClient(server.address, model="search", api_key=DEFAULT_KEY) as client:
            return await client.info()

    assert asyncio.run(fetch_info()) == clients["search"].info


def test_model_that_is_not_served_is_named_in_error(server):
    with (
        Client(server.address, model="ranker") as client,
        pytest.raises(Unavailable, match="ranker"),
    ):
        client.get_status()


def test_earlier_proxy_returns_unpacked_response(server):
    result = send_raw_request(server, [TEXT.encode()], headers=APP_HEADERS, task="queries")
    assert result.as_numpy("vectors_float32").any()


def test_index_remembers_server_model(server, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("LATECHUNK_API_KEY", APP_KEY)
    (tmp_path / "lease.txt").write_text(TEXT)
    index, server_flags = str(tmp_path / "index"), ["--server", server.address]
    arguments = [str(tmp_path / "lease.txt"), "-o", index, "--server-model", "search"]
    assert main(["embed", *arguments, *server_flags]) == 0
    assert Index(index).origin.server_model == "search"
    assert main(["search", index, "lease", *server_flags]) == 0  # the default model is rejected
    assert main(["search", index, "lease"]) == 1
    assert f"pass --server {server.address}" in capsys.readouterr().err
    assert main(["embed", *arguments]) == 1
    assert "--server-model needs --server" in capsys.readouterr().err


@pytest.mark.parametrize("name", SHAPES)
def test_http_request_has_one_access_line(server, name):
    response = post_text(server, name, x_request_id=f"http-{name}")
    post_text(server, name, key="secret-wrong", x_request_id=f"rejected-{name}")
    assert wait_for_event(server, request_id=f"rejected-{name}")["status"] == "unauthenticated"
    event = wait_for_event(server, request_id=response.headers["x-request-id"])
    expected = {"key": "app", "model": name, "task": "documents", "status": "ok"}
    assert expected.items() <= event.items()
    assert event["tokens"] == response.json()["usage"]["total_tokens"]
    stages = [event[f"{stage}_ms"] for stage in ("queue", "tokenize", "compute")]
    assert min(stages) > 0
    assert sum(stages) <= event["total_ms"]


def test_submit_fills_context(server, clients):
    client, context = clients["search"], RequestContext(authorization=f"Bearer {DEFAULT_KEY}")
    sections = [Section([TEXT] * 4)] * 30  # several batches
    params = client.info.resolve_params("documents")
    results = client.submit(sections, params, context).result()
    assert (context.key_name, context.reached_engine) == ("default", True)
    assert context.token_count == sum(result.window_stats[:, 1].sum() for result in results)
    event = wait_for_event(server, request_id=context.request_id)
    assert event["compute_ms"] == pytest.approx(1000 * context.compute_seconds, abs=0.001)


def test_grpc_request_id_is_taken_or_made_and_returned(server):
    assert send_triton_request(server, "grpc-1", task="queries").get_response().id == "grpc-1"
    assert wait_for_event(server, request_id="grpc-1")["task"] == "queries"
    [generated_id] = send_triton_request(server, task="queries").as_numpy("request_id")
    assert wait_for_event(server, request_id=generated_id.decode())["status"] == "ok"
    with (
        Client(server.address, api_key="secret-wrong") as client,
        pytest.raises(Unauthenticated) as error,
    ):
        client.get_status()
    assert wait_for_event(server, request_id=error.value.request_id)["level"] == "WARNING"


def test_request_id_is_inert_and_bounded(server):
    request_id = 'x\n{"time":"2030-01-01T00:00:00.000Z","event":"forged"}\x1b[2J\u202e' + "y" * 9000
    [returned_id] = send_triton_request(server, request_id, task="queries").as_numpy("request_id")
    assert re.fullmatch(rb"x_[\w:.-]{126}", returned_id)
    assert wait_for_event(server, request_id=returned_id.decode())
    assert not find_events(server, event="forged")


def test_rate_limit_covers_both_protocols_and_one_key(server, clients):
    assert post_text(server, key=LIMITED_KEY, text=TEXT * 20).status_code == 200
    response = post_text(server, key=LIMITED_KEY, x_request_id="limited-1")
    assert response.status_code == 429
    assert wait_for_event(server, request_id="limited-1")["status"] == "rate_limited"
    [event] = find_events(server, key="limited", status="ok")
    debt_seconds = event["tokens"] - 60
    assert 0 < int(response.headers["retry-after"]) <= debt_seconds
    with (
        Client(server.address, model="search", api_key=LIMITED_KEY, retry_seconds=1) as client,
        pytest.raises(RateLimited, match="tokens_per_minute=60") as error,
    ):
        client.embed_queries([TEXT])
    assert 1 < error.value.retry_after_seconds < debt_seconds
    assert clients["search"].embed_queries([TEXT]).any()
    expected = {"requests": 3, "tokens": event["tokens"], "rate_limited": 2}
    wait_until(
        lambda: (
            read_samples(server, 'key="limited",model="search"')
            == {
                f'latechunk_key_{name}_total{{key="limited",model="search"}}': value
                for name, value in expected.items()
            }
        ),
        timeout=20,
    )


def test_keys_rotate_under_load_without_failed_request(server):
    state, is_done = SimpleNamespace(key=APP_KEY), threading.Event()
    used_keys = {}

    def send_requests(protocol, name):
        while not is_done.is_set():
            key = state.key
            if protocol == "http":
                post_text(server, name, key).raise_for_status()
            else:
                with Client(server.address, model=name, api_key=key, retry_seconds=0) as client:
                    client.embed_queries([TEXT])
            used_keys[protocol, name] = key

    def wait_for_callers():
        """Block until every caller has completed another request, with the current key."""
        used_keys.clear()
        wait_until(lambda: is_done.is_set() or list(used_keys.values()) == [state.key] * 4)

    with ThreadPoolExecutor(4) as pool:
        futures = [pool.submit(send_requests, p, n) for p in ("http", "grpc") for n in SHAPES]
        for future in futures:
            future.add_done_callback(lambda _: is_done.set())
        try:
            for new_key in "secret-2", "secret-3", APP_KEY:
                old_key = state.key
                server.secret.write_keys(KEYS | {"app": {"keys": [old_key, new_key]}})
                state.key = new_key
                wait_for_callers()
                content = json.dumps(KEYS | {"app": {"keys": [new_key]}})
                for partial_content in "", content[:-1]:
                    server.secret.path.write_text(partial_content)
                    assert post_text(server, key="secret-wrong").status_code == 401
                    wait_for_callers()
                server.secret.path.write_text(content)
                wait_until(lambda key=old_key: post_text(server, key=key).status_code == 401)
        finally:
            is_done.set()
    for future in futures:
        future.result()


def test_load_on_one_model_leaves_metrics_of_other_untouched(server, clients):
    def send_queries(name, query_count):
        """Return when the metrics of `name` include them. Token usage is published last."""
        client, series = clients[name], f'latechunk_key_tokens_total{{key="app",model="{name}"}}'
        params = client.info.resolve_params("queries")
        for _ in range(query_count):
            context = RequestContext()
            client.submit([Section([TEXT], is_raw_text=True)], params, context).result()
        wait_for_event(server, request_id=context.request_id)
        token_count = sum(event["tokens"] for event in find_events(server, key="app", model=name))
        wait_until(lambda: read_samples(server)[series] == token_count)

    send_queries("latechunk", 1)
    before = read_samples(server, 'model="latechunk"')
    send_queries("search", 20)
    assert read_samples(server, 'model="latechunk"') == before
    assert before['latechunk_responses_total{model="latechunk",status="ok",task="queries"}'] > 0


def test_histograms_are_typed_and_agree_with_access_log(server):
    assert "# TYPE latechunk_request_seconds histogram\n" in read_metrics_page(server)
    events = find_events(server, model="search", task="queries", status="ok")
    labels = '{model="search",task="queries"}'
    count_series = f"latechunk_request_queue_seconds_count{labels}"
    wait_until(lambda: read_samples(server)[count_series] == len(events), timeout=20)
    samples = read_samples(server, 'model="search",task="queries"')
    for name, field in ("request_seconds", "total_ms"), ("request_queue_seconds", "queue_ms"):
        assert samples[f"latechunk_{name}_count{labels}"] == len(events)
        total_seconds = sum(event[field] for event in events) / 1000
        assert samples[f"latechunk_{name}_sum{labels}"] == pytest.approx(
            total_seconds, abs=1e-6 * len(events)
        )
        buckets = [value for series, value in samples.items() if f"_{name}_bucket" in series]
        assert buckets == sorted(buckets)
        assert buckets[-1] == len(events)


@pytest.mark.parametrize("name", SHAPES)
def test_traceparent_continues_through_api_proxy_and_engine(server, name):
    trace_id, parent_id = os.urandom(16).hex(), "00f067aa0ba902b7"
    post_text(server, name, traceparent=f"00-{trace_id}-{parent_id}-01")
    wait_until(lambda: len(server.receiver.find_spans(trace_id)) == 6, timeout=20)
    spans = server.receiver.find_spans(trace_id)
    api, proxy, engine = (spans[key] for key in ("POST /v1/embeddings", "triton.proxy", "engine"))
    assert api.parent_span_id.hex() == parent_id
    stages = [(spans[stage], engine) for stage in ("tokenize", "queue", "compute")]
    for span, parent in (proxy, api), (engine, proxy), *stages:
        assert span.parent_span_id == parent.span_id
        assert parent.start_time_unix_nano <= span.start_time_unix_nano <= span.end_time_unix_nano
    attributes = {item.key: item.value.string_value for item in engine.attributes}
    assert attributes["gen_ai.request.model"] == name
    assert (
        attributes["latechunk.request_id"]
        == wait_for_event(server, trace_id=trace_id)["request_id"]
    )


def test_client_propagates_current_span(server, clients):
    with TracerProvider().get_tracer("application").start_as_current_span("search") as span:
        clients["search"].embed_queries([TEXT])
    ids = span.get_span_context()
    wait_until(
        lambda: "triton.proxy" in server.receiver.find_spans(f"{ids.trace_id:032x}"), timeout=20
    )
    proxy = server.receiver.find_spans(f"{ids.trace_id:032x}")["triton.proxy"]
    assert int.from_bytes(proxy.parent_span_id) == ids.span_id


def test_engine_restart_is_logged_and_survives_invalid_keys_file(server, clients):
    server.secret.path.write_text("{")
    invalid_series = 'latechunk_keys_file_invalid{model="search"}'
    wait_until(lambda: read_samples(server)[invalid_series] == 1)
    processes = psutil.Process(server.process.pid).children(recursive=True)
    [stub] = [p for p in processes if any("/search/1/" in argument for argument in p.cmdline())]
    stub.children()[0].kill()
    assert clients["search"].embed_queries([TEXT]).any()
    assert "signal 9" in wait_for_event(server, event="engine_restart", model="search")["message"]
    with Client(server.address, model="search") as client, pytest.raises(Unauthenticated):
        client.get_status()
    assert read_samples(server)['latechunk_engine_restarts_total{model="search"}'] == 1
    server.secret.write_keys(KEYS)


def test_prometheus_evaluates_every_dashboard_and_alert_query(server, clients):
    if not server.prometheus:
        pytest.skip("prometheus is not on PATH")
    process = psutil.Process(server.prometheus.pid)
    wait_until(lambda: any(s.status == "LISTEN" for s in process.net_connections()))
    [port] = [s.laddr.port for s in process.net_connections() if s.status == "LISTEN"]

    def call_api(path, **parameters):
        response = requests.get(f"http://127.0.0.1:{port}/api/v1/{path}", parameters)
        assert response.ok, response.text
        return response.json()["data"]

    def evaluate_query(expression):
        expression = re.sub(r"\$\w+", ".*", expression.replace("$__rate_interval", "1m"))
        results = call_api("query", query=expression)["result"]
        return [result for result in results if result["value"][1] != "NaN"]

    def has_scraped_load():
        clients["search"].embed_queries([TEXT])
        is_ready = requests.get(f"http://127.0.0.1:{port}/-/ready").ok
        return is_ready and evaluate_query("rate(latechunk_request_seconds_sum[1m]) > 0")

    wait_until(has_scraped_load)
    dashboard = json.loads((ROOT / "deploy/dashboard.json").read_text())
    queries = [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]
    queries += [
        re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).expand(r"count(\1) by (\2)")
        for variable in dashboard["templating"]["list"][1:]
    ]
    [group] = call_api("rules")["groups"]
    # Without its threshold, an alert's expression has a value on a healthy server too.
    queries += [re.sub(r" (>|==) [\d.]+$", "", rule["query"]) for rule in group["rules"]]
    for query in queries:
        assert bool(evaluate_query(query)) == ("gpu_memory" not in query), query
    assert all(rule["health"] != "err" for rule in group["rules"])
    assert call_api("metadata")["latechunk_request_seconds"][0]["type"] == "histogram"


def test_log_and_spans_hold_no_text_and_no_key(server, clients):
    for parameters in (
        {"task": TEXT},
        {"task": "queries", TEXT: 1},
        {"task": "queries", "window": TEXT},
    ):
        with pytest.raises(triton.InferenceServerException):
            send_triton_request(server, **parameters)
    post_text(server, model=TEXT)
    requests.get(f"{server.url}/confidential?key={APP_KEY}", headers=APP_HEADERS)
    server.secret.path.write_text(json.dumps({APP_KEY: TEXT}))
    assert post_text(server, key="secret-wrong").status_code == 401
    server.process.terminate()
    assert server.process.wait(30) == 0
    assert find_events(server, event="request", status="invalid")
    assert any("entry 1" in event["reason"] for event in find_events(server, event="keys_rejected"))
    for content in server.log_path.read_text(), str(server.receiver.exports):
        assert "app" in content
        assert not re.search("confidential|secret-", content)
