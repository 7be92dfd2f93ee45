"""A gRPC channel to one Triton server, and its credentials."""

import os
import re
import threading
from collections.abc import Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, Self

from tritonclient.grpc import InferenceServerClient, InferInput
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from latechunk import protocol
from latechunk.errors import (
    DeadlineExceeded,
    EngineRestarting,
    LatechunkError,
    Overloaded,
    RateLimited,
    Unauthenticated,
    Unavailable,
)
from latechunk.utils.futures import complete_future

_CHANNEL_OPTIONS = {
    "grpc.max_send_message_length": -1,
    "grpc.max_receive_message_length": -1,
    "grpc.enable_http_proxy": 0,  # gRPC would follow http_proxy even for loopback
    "grpc.use_local_subchannel_pool": 1,  # a new client does not inherit another's backoff
    "grpc.initial_reconnect_backoff_ms": 100,
    "grpc.min_reconnect_backoff_ms": 5000,  # despite its name, the connection timeout
    "grpc.max_reconnect_backoff_ms": 1000,
    # Keepalive detects a dead host. Triton disconnects clients that ping within five minutes.
    "grpc.keepalive_time_ms": 360_000,
    "grpc.http2.max_pings_without_data": 0,
}

# gRPC stores a deadline as int64 nanoseconds, and one that overflows expires immediately.
_MAX_TIMEOUT_SECONDS = 365 * 24 * 3600

_ERRORS_BY_STATUS: dict[str, tuple[type[LatechunkError], str]] = {
    "UNAVAILABLE": (Unavailable, "no latechunk server is available at {}"),
    "CANCELLED": (Unavailable, "the server at {} cancelled the request"),
    "NOT_FOUND": (Unavailable, "the server at {} does not serve this model"),
    "INTERNAL": (Unavailable, "the server at {} failed"),
    "DEADLINE_EXCEEDED": (DeadlineExceeded, "the server at {} did not respond before the timeout"),
    "INVALID_ARGUMENT": (LatechunkError, "the server at {} rejected the request"),
}


@dataclass(frozen=True)
class Tls:
    """TLS configuration. `authority`, `certificate` and `key` are paths of PEM files."""

    authority: str | os.PathLike[str] | None = None
    """The CA that signed the server's certificate. The default is the system's CAs."""
    certificate: str | os.PathLike[str] | None = None
    """With `key`, the client certificate for mutual TLS."""
    key: str | os.PathLike[str] | None = None
    server_name: str | None = None
    """The name in the server's certificate, if it is not the one in the address."""


@dataclass(frozen=True)
class Credentials:
    """The request metadata and TLS configuration of a connection."""

    headers: Mapping[str, str] = field(repr=False)
    tls: Tls | None

    @classmethod
    def from_options(
        cls, api_key: str | None, headers: Mapping[str, str] | None, tls: bool | Tls
    ) -> Self:
        """Validate and combine the `api_key`, `headers` and `tls` arguments of `Client`."""
        metadata = {name.lower(): value for name, value in (headers or {}).items()}
        if api_key:
            metadata[protocol.API_KEY_HEADER] = f"Bearer {api_key}"
        for name, value in metadata.items():
            if not (re.fullmatch(r"[a-z0-9_.-]+", name) and re.fullmatch(r"[ -~]*", value)):
                raise LatechunkError(f"the header {name!r} must be printable ASCII, on one line")
        return cls(metadata, Tls() if tls is True else tls or None)


@dataclass(slots=True)
class TritonRequest:
    """One inference request to `model`. `headers` override those of the connection."""

    model: str
    tensors: protocol.Tensors
    parameters: dict[str, Any]
    request_id: str = ""
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)


class Connection:
    def __init__(self, address: str, host: str, credentials: Credentials) -> None:
        """Create a channel to `address`. TLS verifies `host`, the name that resolved to it."""
        self.address = address
        self._headers = dict(credentials.headers)
        self._lock = threading.Lock()
        tls = credentials.tls
        tls_options = {"grpc.ssl_target_name_override": tls.server_name or host} if tls else {}
        try:
            self._triton_client: InferenceServerClient | None = InferenceServerClient(
                address,
                ssl=bool(tls),
                root_certificates=tls and tls.authority,
                certificate_chain=tls and tls.certificate,
                private_key=tls and tls.key,
                channel_args=list((_CHANNEL_OPTIONS | tls_options).items()),
            )
        except OSError as error:
            raise LatechunkError(f"could not read a file for TLS: {error}") from error

    def send_request(self, request: TritonRequest, timeout: float) -> Future[protocol.Tensors]:
        """Send `request`, with a gRPC deadline of `timeout` seconds.

        Cancelling the returned future cancels the RPC.
        """
        inputs = [
            InferInput(name, array.shape, np_to_triton_dtype(array.dtype)).set_data_from_numpy(
                array
            )
            for name, array in request.tensors.items()
        ]
        future: Future[protocol.Tensors] = Future()
        address = self.address

        def handle_response(result: Any, error: InferenceServerException | None) -> None:
            def read_outputs() -> protocol.Tensors:
                if error:
                    raise _convert_error(error, address)
                return {
                    output.name: result.as_numpy(output.name)
                    for output in result.get_response().outputs
                }

            complete_future(future, read_outputs)

        # tritonclient stores the latest RPC in an attribute, so threads would swap responses.
        with self._lock:
            if self._triton_client is None:
                raise LatechunkError("this Client is closed")
            rpc = self._triton_client.async_infer(
                request.model,
                inputs,
                handle_response,
                client_timeout=min(timeout, _MAX_TIMEOUT_SECONDS),
                request_id=request.request_id,
                headers={**self._headers, **request.headers},
                parameters=request.parameters,
            )
        future.add_done_callback(lambda done: done.cancelled() and rpc.cancel())
        return future

    def close(self) -> None:
        """Close the channel, which cancels its in-flight RPCs."""
        with self._lock:
            triton_client, self._triton_client = self._triton_client, None
        if triton_client:
            triton_client.close()


def _convert_error(error: InferenceServerException, address: str) -> LatechunkError:
    message, request_id = protocol.split_request_id(str(error.message()))
    converted = _create_error(str(error.status()).removeprefix("StatusCode."), message, address)
    converted.request_id = request_id
    return converted


def _create_error(status: str, message: str, address: str) -> LatechunkError:
    """Triton's Python backend has few status codes, so the engine's messages refine them."""
    if message.startswith(protocol.OVERLOADED_PREFIX):
        return Overloaded(f"{address}: {message}")
    if message.startswith(protocol.RATE_LIMITED_PREFIX):
        return RateLimited(f"{address}: {message}", protocol.parse_retry_after(message))
    error_type, template = _ERRORS_BY_STATUS.get(
        status, (LatechunkError, "the request to {} failed")
    )
    if message.startswith(protocol.RESTARTING_PREFIX):
        error_type = EngineRestarting
    elif message == protocol.INVALID_KEY_MESSAGE or status == "UNAUTHENTICATED":
        error_type = Unauthenticated
    return error_type(f"{template.format(address)}: {message}")
