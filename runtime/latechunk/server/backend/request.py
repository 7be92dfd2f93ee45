"""A request in the engine process, from the proxy's message to its response."""

import json
import time
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, Self

from latechunk import protocol
from latechunk.core.context import RequestContext
from latechunk.errors import LatechunkError
from latechunk.server.access_log import Status
from latechunk.server.auth import ApiKey
from latechunk_proxy.channel import Header


@dataclass(slots=True)
class InferenceRequest:
    """A Triton request. `outputs` receives its response tensors or its error."""

    inputs: protocol.Tensors
    parameters: dict[str, Any]
    """Without forwarded headers, which are in `context`."""
    context: RequestContext
    timeout: float | None = None
    proxy_time_ns: int | None = None
    """The Unix time at which the proxy received it, unless that is from an earlier release."""
    outputs: Future[protocol.Tensors] = field(default_factory=Future)
    arrival_time: float = field(default_factory=time.monotonic)
    cancelled: bool = False
    """Set when the client cancels the request, or its gRPC deadline expires."""
    parse_error: LatechunkError | None = None
    returns_usage: bool = False
    key: ApiKey | None = None
    charged_tokens: int = 0
    """The estimate that was taken from the rate limit of `key`."""
    result_status: Status = "ok"
    """The status if `outputs` has a result, in which single inputs can still have failed."""

    @classmethod
    def from_message(cls, header: Header, inputs: protocol.Tensors) -> Self:
        parse_error = None
        try:
            # Forwarded headers are among them, in the letter case that the client chose.
            parameters = {k.lower(): v for k, v in json.loads(header["parameters"]).items()}
        except ValueError as error:
            parameters = {}
            parse_error = LatechunkError(f"the request's parameters are invalid: {error}")
        header_id = str(parameters.pop(protocol.REQUEST_ID_HEADER, ""))
        traceparent = parameters.pop(protocol.TRACEPARENT_HEADER, None)
        context = RequestContext(
            header.get("request_id") or header_id,
            None if traceparent is None else str(traceparent),
            str(parameters.pop(protocol.API_KEY_HEADER, "")),
        )
        return cls(
            inputs,
            parameters,
            context,
            header["timeout"],
            header.get("time_ns"),
            parse_error=parse_error,
            returns_usage=parameters.pop(protocol.USAGE_PARAMETER, False) is True,
        )

    def is_cancelled(self) -> bool:
        """Return whether the client has cancelled the request, or `timeout` has expired."""
        is_expired = self.timeout and time.monotonic() > self.arrival_time + self.timeout
        return self.cancelled or bool(is_expired)
