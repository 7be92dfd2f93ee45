"""Forward Triton's requests and cancellations to the engine, and its responses to Triton."""

import itertools
import shutil
import threading
import time
from contextlib import suppress
from typing import Any

import triton_python_backend_utils as triton

from .channel import MAX_ERROR_CHARACTERS, Channel, Header, ProtocolError, Tensors
from .inputs import find_input_error
from .metrics import MetricPublisher
from .supervisor import write_log

_CANCELLATION_POLL_SECONDS = 0.05
_MAX_POLL_DUTY_CYCLE = 0.05
_MAX_REQUEST_ID_CHARACTERS = 1024  # the engine truncates it further
_COUNTERS = {
    "engine_restarts": "Engine restarts",
    "undelivered_responses": "Responses too large for /dev/shm",
    "proxy_rejections": "Requests that were too large or malformed to forward",
    "proxy_unavailable": "Requests that failed because no engine was running",
}
_SMALL_RESPONSE_BYTES = 2**16
_SHARED_MEMORY_MARGIN_BYTES = 2**28  # for requests that arrive while a response is written


class PendingRequest:
    """Triton frees a request with its response, so a cancellation check must not overlap that."""

    def __init__(self, sender: Any) -> None:
        self._sender = sender
        self._lock = threading.Lock()

    def is_cancelled(self) -> bool:
        with self._lock:
            return self._sender is not None and bool(self._sender.is_cancelled())

    def take_sender(self) -> Any:
        with self._lock:
            sender, self._sender = self._sender, None
        return sender


class RequestDispatcher:
    """Tracks the pending requests, so that each gets exactly one response."""

    def __init__(self, model: str) -> None:
        self._model = model
        self._channel: Channel | None = None
        self._unavailable_reason = "the engine has not started"
        self._message_ids = itertools.count()
        self._pending: dict[int, PendingRequest] = {}
        self._lock = threading.Lock()
        self._is_draining = False
        self._metrics = MetricPublisher()

    @property
    def is_ready(self) -> bool:
        return self._channel is not None

    def forward_request(self, request: Any, inputs: Tensors) -> None:
        message_id, sender = next(self._message_ids), request.get_response_sender()
        try:
            parameters, request_id = request.parameters(), request.request_id()
        except UnicodeDecodeError:
            self._reject_request(sender, "a parameter, a header or the request id is not UTF-8")
            return
        if error := find_input_error(inputs, parameters):
            self._reject_request(sender, error)
            return
        header = {
            "type": "request",
            "id": message_id,
            "parameters": parameters,
            "timeout": request.timeout() / 1e6,
            "request_id": request_id[:_MAX_REQUEST_ID_CHARACTERS],
            "time_ns": time.time_ns(),
        }
        with self._lock:
            if channel := self._channel:
                self._pending[message_id] = PendingRequest(sender)
        if not channel:
            send_error(sender, "UNAVAILABLE", self._unavailable_reason)
            self._increment_counter("proxy_unavailable")
            return
        try:
            channel.send(header, inputs)
        except ProtocolError as failure:
            if pending := self._pending.pop(message_id, None):
                self._reject_request(pending.take_sender(), str(failure))

    def poll_cancellations(self) -> None:
        """Forward cancellations, until `begin_drain` has been called and no request is pending.

        Triton has no callback for them, and each check is a round trip to its process. So a request
        is first checked after one interval, and the interval grows with the number of requests.
        """
        cancelled_ids: set[int] = set()
        poll_seconds = 0.0
        while self._pending or not self._is_draining:
            pending = self._pending.copy()
            cancelled_ids &= pending.keys()
            time.sleep(max(_CANCELLATION_POLL_SECONDS, poll_seconds / _MAX_POLL_DUTY_CYCLE))
            start_time = time.thread_time()
            for message_id, request in pending.items():
                is_new = message_id not in cancelled_ids and request.is_cancelled()
                if is_new and (channel := self._channel):
                    cancelled_ids.add(message_id)
                    channel.send({"type": "cancel", "id": message_id})
            poll_seconds = time.thread_time() - start_time

    def begin_drain(self) -> None:
        self._is_draining = True

    def close(self) -> None:
        self._metrics.close()

    def handle_ready(self, channel: Channel, header: Header, is_restart: bool) -> None:
        for name in _COUNTERS:
            self._increment_counter(name, int(is_restart and name == "engine_restarts"))
        self._metrics.publish(header["metrics"]).result()
        self._channel = channel

    def handle_message(self, header: Header, tensors: Tensors) -> None:
        if header["type"] == "heartbeat":
            self._metrics.publish(header["metrics"])
            return
        sender = self._pending.pop(header["id"]).take_sender()
        if "error" in header:
            send_error(sender, header["status"], header["error"])
        elif not send_outputs(sender, tensors):
            self._increment_counter("undelivered_responses")

    def handle_unavailable(self, reason: str) -> None:
        with self._lock:
            self._unavailable_reason, self._channel = reason, None
            pending, self._pending = self._pending, {}
        for request in list(pending.values()):
            send_error(request.take_sender(), "UNAVAILABLE", reason)
        self._increment_counter("proxy_unavailable", len(pending))
        self._metrics.reset_gauges()

    def _reject_request(self, sender: Any, reason: str) -> None:
        """`reason` is logged, so it must not quote the request."""
        send_error(sender, "INVALID_ARG", reason)
        write_log(f"rejected a request: {reason}")
        self._increment_counter("proxy_rejections")

    def _increment_counter(self, name: str, count: int = 1) -> None:
        labels = {"model": self._model}
        self._metrics.publish(
            [(f"latechunk_{name}_total", _COUNTERS[name], "COUNTER", labels, count)]
        )


def send_outputs(sender: Any, tensors: Tensors) -> bool:
    """Send `tensors`, or an error if they do not fit in /dev/shm. Return whether they fit."""
    outputs = [triton.Tensor(name, array) for name, array in tensors.items()]
    byte_count = sum(array.nbytes for array in tensors.values())
    if byte_count <= _SMALL_RESPONSE_BYTES or _allocate_shared_memory(outputs, byte_count):
        _send_response(sender, outputs, None)
        return True
    message = (
        f"the response of {byte_count:,} bytes does not fit in the server's /dev/shm: send fewer "
        "chunks in one request, or raise the container's --shm-size"
    )
    write_log(message)
    send_error(sender, "INVALID_ARG", message)
    return False


def _allocate_shared_memory(outputs: list[Any], byte_count: int) -> bool:
    """Return whether `outputs` fit in Triton's shared memory pool.

    A failed `send` closes its sender, so no error could follow it. A tensor keeps its allocation
    once it has been an input, so a request to a model that does not exist allocates safely.
    """
    if shutil.disk_usage("/dev/shm").free > byte_count + _SHARED_MEMORY_MARGIN_BYTES:
        return True
    request = triton.InferenceRequest(
        model_name="latechunk-allocation", inputs=outputs, requested_output_names=[]
    )
    with suppress(triton.TritonModelException):  # Triton allows no such request during its exit
        return "shared memory" not in request.exec().error().message()
    return True


def send_error(sender: Any, status: str, message: str) -> None:
    """Send `message` with `status`, the name of a `TritonError` code."""
    # A message can quote a request's text, and Triton accepts only valid UTF-8.
    text = message[:MAX_ERROR_CHARACTERS].encode(errors="backslashreplace").decode()
    _send_response(sender, [], triton.TritonError(text, getattr(triton.TritonError, status)))


def _send_response(sender: Any, outputs: list[Any], error: Any) -> None:
    try:
        response = triton.InferenceResponse(outputs, error)
        sender.send(response, flags=triton.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
    except triton.TritonModelException as failure:  # such as a full /dev/shm
        write_log(f"cannot send a response: {failure}")
