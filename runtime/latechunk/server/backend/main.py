"""The engine process: an `EmbeddingService` that the proxy in Triton reaches over a socket."""

import logging
import os
import signal
import socket
import threading
import time
from concurrent.futures import CancelledError, Future
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

from latechunk.errors import LatechunkError
from latechunk.protocol import MODEL_NAME, append_request_id, validate_model_name
from latechunk.server.access_log import Status, classify_error
from latechunk.server.auth import KeyStore
from latechunk.server.backend.request import InferenceRequest
from latechunk.server.backend.service import EmbeddingService
from latechunk.server.config import DEFAULT_MAX_RESTARTS, ServerConfig
from latechunk.server.tracing import export_traces
from latechunk.utils.logs import configure_logging, read_log_settings
from latechunk_proxy.channel import (
    PROTOCOL_VERSION,
    Channel,
    ChannelClosedError,
    Header,
    ProtocolError,
    Tensors,
)

_HEARTBEAT_SECONDS = 0.5
_FLUSHES_PER_HEARTBEAT = 4  # a smaller batch holds the GIL for less time, and a crash loses less
_EXIT_TIMEOUT_SECONDS = 2
_TRITON_STATUSES: dict[Status, str] = {
    "invalid": "INVALID_ARG",
    "unauthenticated": "INVALID_ARG",
    "rate_limited": "UNAVAILABLE",
    "overloaded": "UNAVAILABLE",
    "unavailable": "UNAVAILABLE",
    "cancelled": "CANCELLED",
    "internal": "INTERNAL",
}

_logger = logging.getLogger(__name__)


def run_engine(socket_fd: int) -> int:
    """Serve the proxy on the socket `socket_fd` until it closes, and return the exit status."""
    # A signal to the process group must not interrupt the drain, which Triton directs.
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, lambda *_: None)
    try:
        connection = socket.socket(fileno=socket_fd)
    except (OSError, ValueError) as error:
        raise LatechunkError(f"--socket-fd={socket_fd} is not a socket: {error}") from error
    connection.set_inheritable(False)
    channel = Channel(connection)
    threading.Thread(target=_exit_after_disconnect, args=[channel], daemon=True).start()
    with ExitStack() as stack:
        try:
            stack.callback(configure_logging(*read_log_settings("info")).flush)
            stack.enter_context(export_traces())
            service, config, key_store = _load_service(channel.receive()[0])
        except Exception as error:
            if not isinstance(error, LatechunkError | ProtocolError):
                _logger.exception("the engine failed to load")
            _send_failure(channel, error)
            return 1
        max_restarts = DEFAULT_MAX_RESTARTS if config.max_restarts is None else config.max_restarts
        channel.send(
            {
                "type": "ready",
                "max_restarts": max_restarts,
                "metrics": service.metrics.collect(),
                "state": key_store.last_valid_content,
            }
        )
        threading.Thread(
            target=_send_heartbeats, args=[channel, service, key_store], daemon=True
        ).start()
        with suppress(ChannelClosedError):
            _serve_requests(channel, service)
        service.close()
    return 0


def _load_service(header: Header) -> tuple[EmbeddingService, ServerConfig, KeyStore]:
    """A proxy from an earlier release sends no `model` and no `state`."""
    if header["version"] != PROTOCOL_VERSION:
        raise LatechunkError(
            f"the model repository uses protocol version {header['version']}, and this engine "
            f"version {PROTOCOL_VERSION}. Run `latechunk deploy` again"
        )
    config = ServerConfig.from_parameters(header["parameters"])
    key_store = KeyStore.from_environment(header.get("state"))
    bundle, model = Path(header["bundle"]), validate_model_name(header.get("model", MODEL_NAME))
    return EmbeddingService(bundle, config, model, key_store), config, key_store


def _serve_requests(channel: Channel, service: EmbeddingService) -> None:
    pending: dict[int, InferenceRequest] = {}

    def send_response(message_id: int, outputs: Future[Tensors]) -> None:
        request, header = pending.pop(message_id), {"type": "response", "id": message_id}
        error = CancelledError() if outputs.cancelled() else outputs.exception()
        if error is None:
            try:
                channel.send(header, outputs.result())
            except ProtocolError as failure:
                error = LatechunkError(f"the response: {failure}")
        status = request.result_status if error is None else classify_error(error)
        if error is not None:
            message = append_request_id(_describe_error(error), request.context.request_id)
            channel.send(header | {"status": _TRITON_STATUSES[status], "error": message})
        # After the response, so that this adds nothing to its latency.
        service.record_request(request, status)
        if status == "internal":
            _logger.error("request %s failed", request.context.request_id, exc_info=error)

    # A function, so that no variable keeps a request's tensors alive during the next receive.
    def handle_message(header: Header, inputs: Tensors) -> None:
        if header["type"] == "cancel":
            if request := pending.get(header["id"]):
                request.cancelled = True
            return
        pending[header["id"]] = request = InferenceRequest.from_message(header, inputs)
        request.outputs.add_done_callback(partial(send_response, header["id"]))
        service.handle_request(request)

    while True:
        handle_message(*channel.receive())


def _describe_error(error: BaseException) -> str:
    if isinstance(error, CancelledError):
        return "request cancelled by the client, or timeout exceeded"
    return str(error) if isinstance(error, LatechunkError) else f"{type(error).__name__}: {error}"


def _send_heartbeats(channel: Channel, service: EmbeddingService, key_store: KeyStore) -> None:
    """Send metric updates while `service` is healthy. The proxy restarts it after a failure.

    The proxy also keeps the last valid keys file, for a restart while that file is invalid.
    """
    sent_content = None
    try:
        while True:
            for _ in range(_FLUSHES_PER_HEARTBEAT):
                time.sleep(_HEARTBEAT_SECONDS / _FLUSHES_PER_HEARTBEAT)
                service.flush_records()
            service.check_health()
            key_store.refresh_keys()
            header: Header = {"type": "heartbeat", "metrics": service.metrics.collect()}
            if key_store.last_valid_content != sent_content:
                header["state"] = sent_content = key_store.last_valid_content
            channel.send(header)
    except Exception as error:
        _send_failure(channel, error)


def _send_failure(channel: Channel, error: Exception) -> None:
    for handler in logging.getLogger().handlers:  # the proxy kills this process next
        handler.flush()
    channel.send({"type": "failure", "reason": _describe_error(error)})


def _exit_after_disconnect(channel: Channel) -> None:
    """Free the device if the proxy exits during a load or a batch, which can take minutes."""
    channel.wait_until_closed()
    time.sleep(_EXIT_TIMEOUT_SECONDS)
    os._exit(1)
