"""The blocking gRPC client for Triton servers."""

from collections.abc import Mapping, Sequence
from concurrent.futures import Future

from latechunk import protocol
from latechunk.client.connection import Credentials, Tls, TritonRequest
from latechunk.client.headers import create_headers
from latechunk.client.load_balancer import LoadBalancer
from latechunk.client.retry import RetryPolicy, RetryState
from latechunk.core.context import RequestContext, generate_request_id
from latechunk.core.requests import (
    MAX_REQUEST_CHUNKS,
    EmbeddingParams,
    EmbedResponse,
    ModelInfo,
    Section,
)
from latechunk.errors import LatechunkError
from latechunk.frontend.base import BaseEmbedder
from latechunk.frontend.flow_control import FlowLimits
from latechunk.utils.serialization import to_stored


class Client(BaseEmbedder):
    """Has the methods of `Embedder`, and returns the same vectors. It needs no model files.

    Args:
        address: Triton's gRPC endpoint as `HOST:PORT`, or several. Each IP address of a host name
            is a replica. Connections are opened on first use.
        model: The model's name in the server's repository.
        timeout: The limit in seconds for one request, including retries. By default, each attempt
            has a timeout derived from its size and from the server's queue limit and throughput.
        retry_seconds: The retry budget: how long to retry without progress while every replica is
            overloaded or unavailable. The default is 60, and unlimited on a server's waitlist
            or under its rate limit.
        api_key: The server's API key, if it requires one.
        headers: gRPC metadata sent with every request, for a gateway.
        tls: A `Tls`, or True for the system's certificate authorities, which `grpcs://` implies.
    """

    def __init__(
        self,
        address: str | Sequence[str] = "localhost:8001",
        *,
        model: str = protocol.MODEL_NAME,
        timeout: float | None = None,
        retry_seconds: float | None = None,
        api_key: str | None = None,
        headers: Mapping[str, str] | None = None,
        tls: bool | Tls = False,
    ) -> None:
        if not (timeout is None or timeout > 0):
            raise LatechunkError(f"timeout={timeout!r} must be greater than 0")
        if not (retry_seconds is None or retry_seconds >= 0):
            raise LatechunkError(f"retry_seconds={retry_seconds!r} must be at least 0")
        addresses = [address] if isinstance(address, str) else list(address)
        self._model = protocol.validate_model_name(model)
        self._load_balancer = LoadBalancer(
            addresses, Credentials.from_options(api_key, headers, tls), timeout, model=model
        )
        self._retry_policy = RetryPolicy(self._load_balancer, timeout, retry_seconds)

    @property
    def info(self) -> ModelInfo:
        return self._load_balancer.get_description().info

    def get_status(self) -> protocol.ServerDescription:
        """Fetch the current server description. Raise unless a replica is healthy."""
        return self._load_balancer.fetch_description()

    def get_flow_limits(self) -> FlowLimits:
        return FlowLimits(self._load_balancer.get_description().capacity.batch_tokens)

    def get_max_in_flight(self) -> int:
        return super().get_max_in_flight() * max(len(self._load_balancer), 1)

    def submit(
        self,
        sections: list[Section],
        params: EmbeddingParams,
        context: RequestContext | None = None,
    ) -> Future[EmbedResponse]:
        """Send `sections` as one request, with the inputs of `context`, and fill its outputs."""
        info, capacity = self._load_balancer.get_description()
        parameters = to_stored(params) | {"fingerprint": info.fingerprint, protocol.PACKED: True}
        if params.max_chunks == MAX_REQUEST_CHUNKS:  # Triton has a cost for each parameter
            del parameters["max_chunks"]
        if params.prefix is None:
            del parameters["prefix"]
        if context:
            parameters[protocol.USAGE_PARAMETER] = True
        character_count = sum(section.character_count for section in sections)
        # A token costs more in a longer window than the one that the server timed.
        cost_factor = max(params.window / info.long_window, 1)
        attempt_timeout = capacity.compute_timeout(params.task, character_count * cost_factor)
        message = TritonRequest(
            self._model,
            protocol.encode_sections(sections),
            parameters,
            context.request_id if context else generate_request_id(),
            create_headers(context),
        )
        return self._retry_policy.start_request(
            RetryState(message, character_count, attempt_timeout, context)
        )

    def close(self) -> None:
        self._load_balancer.close()
