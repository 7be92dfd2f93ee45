"""Time an endpoint on a workload, interleaved with the worker processes."""

import numpy as np

from latechunk.errors import LatechunkError
from latechunk_bench.performance.baselines.protocol import (
    BenchmarkRequest,
    WorkerError,
    WorkerResult,
    WorkloadSkipped,
)
from latechunk_bench.performance.endpoint.client import EndpointClient
from latechunk_bench.performance.endpoint.connection import InputRejected
from latechunk_bench.performance.endpoint.input_check import validate_no_truncation
from latechunk_bench.performance.results import ENDPOINT
from latechunk_bench.timing import Timer


class EndpointWorker:
    """Sends requests through `client` from this process. The endpoint's memory is not visible."""

    name = ENDPOINT

    def __init__(self, client: EndpointClient) -> None:
        self._client = client
        self._validated_requests: list[BenchmarkRequest] | None = None

    def run(self, requests: list[BenchmarkRequest]) -> WorkerResult:
        seconds, outputs = [], []
        try:
            if self._validated_requests is not requests:
                texts = [text for request in requests for text in request["texts"]]
                validate_no_truncation(self._client, texts)
                self._validated_requests = requests
            for request in requests:
                with Timer() as timer:
                    outputs.append(self._client.embed_texts(request["texts"]))
                seconds.append(timer.seconds)
        except InputRejected as error:
            raise WorkloadSkipped(str(error)) from error
        except LatechunkError as error:
            raise WorkerError(str(error), log="") from error
        vectors = np.concatenate([output.vectors for output in outputs])
        token_count = sum(output.token_count for output in outputs)
        return WorkerResult(seconds, None, None, vectors, token_count)
