"""Texts and helpers that several test files use."""

import json
import re
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from urllib.request import urlopen

import numpy as np
import tritonclient.grpc as triton

from latechunk import Client
from latechunk.core.batch import OUTPUT_NAMES, ModelOutput, TokenSequence, pack_sequences
from latechunk.core.requests import Section
from latechunk.engines.onnx_runtime import create_cpu_session

ROOT = Path(__file__).parent.parent
DEFAULT_MODEL = "nomic-ai/modernbert-embed-base"
ALIASES = ["pplx-embed-context-v1-4b", "pplx-embed-v1-4b", "voyage-context-3"]
SHAPES = ["tiny", "modernbert-tiny"]
TEXTS = {
    path.stem: path.read_text(encoding="utf-8") for path in sorted((ROOT / "tests/texts").iterdir())
}

EDGE_CASE_DOCUMENTS = {
    "empty and blank chunks": ["", "One.", "", " ", "\n\n", "Two.", ""],
    "a typed separator": ["It says <|chunk_sep|> here.", "<|chunk_sep|>", "Next."],
    "typed special tokens": ["See <|endoftext|> and [SEP].", "[CLS]", "[Q] or [D] ?"],
    "NUL": ["left\0right", "\0", "end\0"],
    "wide characters": ["é 中 😀", "cre\u0300me", "\u0301 bare", "\u1112\u1161\u11ab", "ヿ"],
    "one character": ["a"],
}


def start_server(model, **options):
    from latechunk.server.launcher.launcher import Server  # tests/gpu runs without the server extra

    return Server(model, **{"grpc_port": 0, "metrics_port": 0} | options)


@contextmanager
def launch_server(bundle, prefix):
    """Run `latechunk serve` through the command `prefix`, which sets its resource limits."""
    flags = [f"--{name}-port=0" for name in ("grpc", "metrics", "api")]
    command = [*prefix, sys.executable, "-m", "latechunk", "serve", bundle, *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            pattern = r"gRPC at (\S+), the API on port (\d+), metrics on port (\d+)"
            address, api_port, metrics_port = re.search(pattern, process.stdout.readline()).groups()
            ports = {"api": int(api_port), "metrics": int(metrics_port)}
            yield SimpleNamespace(process=process, address=address, ports=ports)
        finally:
            process.terminate()


def create_random_sequence(length, seed=0):
    """Return `length` random tokens, with spans that cover them and one for the last token."""
    spans = [(start, min(start + 23, length)) for start in range(0, length, 23)]
    ids = np.random.default_rng([length, seed]).integers(0, 2000, length)
    return TokenSequence(ids, np.array([*spans, (length - 1, length)]))


def read_metrics_page(server):
    with urlopen(f"http://127.0.0.1:{server.ports['metrics']}/metrics") as page:
        return page.read().decode()


def read_metrics(server, model="latechunk"):
    """Return the metrics by unprefixed name and task. They are published twice a second."""
    pattern = rf'^latechunk_(\w+){{model="{model}",task="(\w+)"}} (\S+)$'
    samples = re.findall(pattern, read_metrics_page(server), re.M)
    return {(name.removesuffix("_total"), task): float(value) for name, task, value in samples}


def wait_until_idle(server):
    """Block until the queue of `server` is empty, and its metrics show that."""
    with Client(server.address) as client:
        wait_until(lambda: client.get_status().capacity.drain_seconds == 0)
    wait_until(lambda: read_metrics(server)["queued_tokens", "documents"] == 0)


def send_raw_request(server, texts, layout=None, headers=None, timeout=None, **parameters):
    """Send one request with plain tritonclient."""
    inputs = [triton.InferInput("texts", [len(texts)], "BYTES")]
    inputs[0].set_data_from_numpy(np.array(texts, object))
    if layout:
        inputs.append(triton.InferInput("layout", [32 * len(layout)], "UINT8"))
        inputs[1].set_data_from_numpy(np.array(layout, "<i8").view(np.uint8).ravel())
    with triton.InferenceServerClient(server.address) as client:
        return client.infer(
            "latechunk", inputs, parameters=parameters, headers=headers, timeout=timeout
        )


def submit_texts(client, texts, task="documents"):
    """Submit `texts` as one request, and return its future."""
    return client.submit(
        [Section([text], is_raw_text=True) for text in texts], client.info.resolve_params(task)
    )


def wait_until(condition, timeout=60):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, f"condition is false after {timeout} s"
        time.sleep(0.02)


def assert_exited(processes):
    import psutil  # tests/gpu runs without the server extra

    _, alive = psutil.wait_procs(processes, timeout=20)
    assert all(process.status() == psutil.STATUS_ZOMBIE for process in alive)


def list_shared_memory(stub):
    """Return the files in /dev/shm that the Python backend's process `stub` has mapped."""
    return [Path(m.path) for m in stub.memory_maps() if m.path.startswith("/dev/shm/latechunk")]


def run_graph(bundle, sequences):
    return ModelOutput(
        *create_cpu_session(bundle / "model.onnx").run(OUTPUT_NAMES, pack_sequences(sequences))
    )


def assert_embeddings_equal(left, right):
    """Assert that two lists of `Embedding` are equal bit for bit."""
    assert len(left) == len(right)
    for a, b in zip(left, right, strict=True):
        np.testing.assert_array_equal(a.vectors, b.vectors, strict=True)
        assert (a.spans, a.tokens, a.windows) == (b.spans, b.tokens, b.windows)


def create_document(model, tokens):
    """Return chunks that `model` encodes as exactly `tokens` tokens."""
    chunks = [" the" * 3] * (tokens // 8) + [" the"]
    missing = tokens - model.embed_documents([chunks])[0].tokens
    return [*chunks[:-1], " the" * (1 + missing)]


def read_index_rows(directory="index"):
    """Return an index as a table, in an order that is independent of its shards."""
    import pyarrow.parquet as pq

    table = pq.read_table(directory).sort_by([("document", "ascending"), ("chunk", "ascending")])
    return table.combine_chunks()


def write_corpus(path, count, edition=0):
    """Write JSON Lines. Each edition changes every third document, and empties the first."""
    lines = TEXTS["english"].split(". ")

    def text(number):
        start = 7 * number + edition * (number % 3 == 0)
        return ". ".join(lines[(start + i) % len(lines)] for i in range(1 + number % 5))

    records = ({"id": n, "text": "" if edition and not n else text(n)} for n in range(count))
    Path(path).write_text("".join(json.dumps(record) + "\n" for record in records))


def write_files(contents):
    for name, content in contents.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, dict):
            content = "".join(json.dumps({"id": k, "text": v}) + "\n" for k, v in content.items())
        Path(name).write_text(content)


def read_indexed_documents(index="index"):
    documents = {}
    for row in read_index_rows(index).to_pylist():
        documents[row["document"]] = documents.get(row["document"], "") + row["text"]
    return documents
