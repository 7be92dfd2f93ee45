"""One stream on a fake GPU engine. The tests count tokens, and never measure time."""

import itertools
import threading
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import pytest

from latechunk import Client, Embedder, protocol
from latechunk.client.load_balancer import LoadBalancer
from latechunk.core.batch import CHUNK_SPANS, SEQUENCE_OFFSETS, ModelOutput
from latechunk.embedder import embedder
from latechunk.engines import Engine
from latechunk.engines.base import get_default_token_budget
from latechunk.frontend import base
from latechunk.frontend.flow_control import REQUEST_BYTES
from latechunk.frontend.outputs import OutputCollector
from latechunk.frontend.request_batcher import RequestBatcher
from latechunk.scheduler.queue import get_batch_size
from latechunk.server.backend.admission import AdmissionController
from latechunk.text.chunking import split_sentences
from support import TEXTS, assert_embeddings_equal, wait_until

BATCH_TOKENS = get_default_token_budget("cuda:0")
BATCH_SECONDS = 0.18
CHUNKS = list(split_sentences(TEXTS["english"]))
QUERIES = [chunk[:30] for chunk in CHUNKS]

WORKLOADS = {
    "given chunks, window 64": lambda model: model.embed_documents([CHUNKS * 40], window=64),
    "given chunks, window 128": lambda model: model.embed_documents([CHUNKS * 2] * 20, window=128),
    "short documents": lambda model: model.embed_documents(QUERIES * 80),
    "queries": lambda model: model.embed_queries(QUERIES * 80),
}


class FakeGpuEngine(Engine):
    """Blocks in each batch until the test releases it."""

    def __init__(self, manifest):
        self.device = "cuda:0"
        self.canary_timing = BATCH_SECONDS, BATCH_TOKENS * manifest.cost_model.estimate_ops(1)
        self.batches, self.semaphore = [], threading.Semaphore(0)
        self._embedding_dim = manifest.dimensions[-1]

    def prepare(self, inputs):
        return inputs

    def compute(self, inputs):
        self.batches.append(inputs)
        assert self.semaphore.acquire(timeout=60)
        vectors = np.ones((len(inputs[CHUNK_SPANS]), self._embedding_dim), np.float32)
        return ModelOutput(vectors.astype(np.int8), vectors)

    def abort(self):
        pass


@pytest.fixture
def gpu_embedder(models, monkeypatch):
    bundle = models.get_bundle("modernbert-tiny", "float")
    with monkeypatch.context() as patch:
        patch.setattr(
            embedder,
            "load_engines",
            lambda bundle_files, *_: [FakeGpuEngine(bundle_files.manifest)],
        )
        fake_embedder = Embedder(bundle)
    with fake_embedder:
        yield fake_embedder
        fake_embedder.scheduler.engines[0].semaphore.release(10_000)


@pytest.fixture
def gpu_client(gpu_embedder, monkeypatch):
    """A client that has the description of a server with `gpu_embedder`, and never connects."""
    description = protocol.ServerDescription(
        gpu_embedder.info, AdmissionController(gpu_embedder, None).get_capacity()
    )
    monkeypatch.setattr(LoadBalancer, "fetch_description", lambda _: description)
    with Client() as client:
        yield client


def is_full_batch(inputs):
    lengths = np.diff(inputs[SEQUENCE_OFFSETS]).tolist()
    return get_batch_size([*lengths, 128], BATCH_TOKENS) == len(lengths)


@pytest.mark.parametrize("workload", WORKLOADS)
@pytest.mark.parametrize("caller", ["gpu_embedder", "gpu_client"])
def test_stream_queues_a_full_batch_while_one_runs(
    request, gpu_embedder, monkeypatch, caller, workload
):
    caller = request.getfixturevalue(caller)
    monkeypatch.setattr(Client, "submit", lambda _, *arguments: gpu_embedder.submit(*arguments))
    scheduler, blocking_futures = gpu_embedder.scheduler, []
    [engine] = scheduler.engines

    class RecordingBatcher(RequestBatcher):
        def run(self, inputs):
            for event in super().run(inputs):
                if isinstance(event, Future):
                    blocking_futures.append(event)
                yield event

    def is_caller_blocked():
        return blocking_futures and not blocking_futures[-1].done()

    monkeypatch.setattr(base, "RequestBatcher", RecordingBatcher)
    queued_tokens = []
    with ThreadPoolExecutor(1) as executor:
        result = executor.submit(WORKLOADS[workload], caller)
        for batch_count in range(1, 6):
            wait_until(lambda count=batch_count: len(engine.batches) == count)
            scheduler._host_executor.submit(bool).result()  # the previous batch has been delivered
            wait_until(is_caller_blocked)
            queued_tokens.append(sum(map(scheduler.count_queued_tokens, ("documents", "queries"))))
            engine.semaphore.release()
        engine.semaphore.release(10_000)
        result.result()
    assert min(queued_tokens) >= BATCH_TOKENS
    assert max(queued_tokens) <= caller.get_max_in_flight() * REQUEST_BYTES  # a token per byte
    assert all(map(is_full_batch, engine.batches[1:6]))


def run_until_backpressure(caller, task, inputs, **kwargs):
    """Read `inputs` until the stream would block, then cancel it."""
    events = caller.create_batcher(OutputCollector(task, "int8"), **kwargs).run(inputs)
    assert isinstance(next(events), Future)
    events.close()


@pytest.mark.parametrize(
    ("task", "inputs"),
    [
        ("queries", QUERIES),
        ("queries", [TEXTS["chinese"][:30]]),
        ("documents", [CHUNKS * 40]),
        ("documents", [TEXTS["english"] * 100]),
    ],
    ids=["queries", "Chinese queries", "given chunks", "long documents"],
)
def test_admission_accepts_all_in_flight_requests_of_one_client(
    gpu_embedder, gpu_client, monkeypatch, task, inputs
):
    admission, request_sizes = AdmissionController(gpu_embedder, None), []

    def submit(_, sections, params):
        request_sizes.append(protocol.validate_request_size(protocol.encode_sections(sections)))
        reserved_tokens = admission.reserve(params.task, request_sizes[-1])
        future = gpu_embedder.submit(sections, params)
        admission.release(params.task, reserved_tokens)
        return future

    monkeypatch.setattr(Client, "submit", submit)
    run_until_backpressure(gpu_client, task, itertools.cycle(inputs))
    assert len(request_sizes) == gpu_client.get_max_in_flight() == 8


@pytest.mark.parametrize("replica_count", [1, 3])
@pytest.mark.parametrize(("byte_count", "expected_count"), [(40_000, 8), (2**19, 4), (2**21, 2)])
def test_client_keeps_fewer_large_requests_in_flight(
    gpu_client, monkeypatch, replica_count, byte_count, expected_count
):
    requests = []
    monkeypatch.setattr(LoadBalancer, "__len__", lambda _: replica_count)
    monkeypatch.setattr(Client, "submit", lambda *_: requests.append(Future()) or requests[-1])
    run_until_backpressure(gpu_client, "documents", itertools.repeat(["a" * byte_count]))
    assert len(requests) == replica_count * expected_count


@pytest.mark.parametrize("chunk", ["", "A chunk."])
def test_infinite_document_has_bounded_read_ahead(gpu_client, monkeypatch, chunk):
    counter = itertools.count()
    monkeypatch.setattr(Client, "submit", lambda *_: Future())
    run_until_backpressure(gpu_client, "documents", [(chunk for _ in counter)], window=64)
    assert next(counter) * (len(chunk) + 1) < 9 * REQUEST_BYTES


def test_vectors_are_invariant_to_request_batching(models):
    bundle, documents = models.get_bundle("modernbert-tiny", "int8"), [CHUNKS * 2, "Short.", CHUNKS]
    with (
        Embedder(bundle, token_budget=1) as unbatched,
        Embedder(bundle, token_budget=16_384) as batched,
    ):
        assert_embeddings_equal(
            *(model.embed_documents(documents, window=64) for model in (unbatched, batched))
        )
