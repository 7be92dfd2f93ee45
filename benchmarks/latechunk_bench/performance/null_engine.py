"""`latechunk engine` with a no-op graph. All other request processing is unchanged.

A request with the parameter `replay` gets a cached response instead, which leaves only the cost of
Triton, the proxy and the socket.
"""

import sys
from unittest.mock import patch

import numpy as np

from latechunk.bundle.loader import Bundle
from latechunk.core.batch import CHUNK_SPANS, ModelOutput, PackedBatch
from latechunk.engines.base import Engine
from latechunk.protocol import Tensors
from latechunk.server.access_log import Status
from latechunk.server.backend.main import run_engine
from latechunk.server.backend.request import InferenceRequest
from latechunk.server.backend.service import EmbeddingService

NULL_ENGINE_COMMAND = (sys.executable, "-P", "-m", "latechunk_bench.performance.null_engine")


class NullEngine(Engine):
    """Returns a constant vector of the model's full dimension for each chunk."""

    def __init__(self, bundle: Bundle) -> None:
        super().__init__(bundle, "cpu", threads=1)
        self.canary_timing = 0.0, 1.0
        self._embedding_dim = bundle.manifest.dimensions[-1]

    def prepare(self, inputs: PackedBatch) -> int:
        return len(inputs[CHUNK_SPANS])

    def compute(self, prepared: int) -> ModelOutput:
        shape = prepared, self._embedding_dim
        return ModelOutput(np.ones(shape, np.int8), np.ones(shape, np.float32))

    def abort(self) -> None:
        """No batch runs for long enough to be aborted."""


class ReplayService(EmbeddingService):
    _cached_outputs: Tensors | None = None

    def handle_request(self, request: InferenceRequest) -> None:
        if not request.parameters.pop("replay", False):
            super().handle_request(request)
        elif self._cached_outputs:
            request.outputs.set_result(self._cached_outputs)
        else:
            super().handle_request(request)
            self._cached_outputs = request.outputs.result()

    def record_request(self, request: InferenceRequest, status: Status) -> None:
        if request.key:  # a replayed request was not authenticated
            super().record_request(request, status)


if __name__ == "__main__":
    with (
        patch("latechunk.embedder.embedder.load_engines", lambda bundle, *_: [NullEngine(bundle)]),
        patch("latechunk.server.backend.main.EmbeddingService", ReplayService),
    ):
        raise SystemExit(run_engine(int(sys.argv[1].removeprefix("--socket-fd="))))
