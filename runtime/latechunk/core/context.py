"""The identity and the measurements of one request, on its way through API, client and engine."""

import os
import random
import re
from dataclasses import dataclass, field

MAX_REQUEST_ID_CHARACTERS = 128

_UNSAFE_ID_CHARACTER = re.compile(r"[^A-Za-z0-9_.:/+=@-]")
_TRACEPARENT_PATTERN = re.compile(
    r"(?!ff)[0-9a-f]{2}(-(?!0{32})[0-9a-f]{32}-[0-9a-f]{16}-[0-9a-f]{2})"
)

_id_generator = random.Random()  # the application may seed the global one
os.register_at_fork(after_in_child=_id_generator.seed)


@dataclass(slots=True)
class RequestContext:
    """The first three fields are inputs, and may be a caller's raw header values.

    The others are outputs, which `submit` fills before its future completes.
    """

    request_id: str = ""
    """Truncated and restricted to characters that are inert in a log or a header, or generated."""
    traceparent: str | None = None
    """The W3C trace context of the parent span. An invalid value becomes None."""
    authorization: str | None = field(default=None, repr=False)
    """The `Authorization` header. It replaces the client's own API key."""

    key_name: str | None = None
    token_count: int = 0
    """Tokens computed, with the overlap of windows."""
    queue_seconds: float = 0
    """Time during which a window of the request was queued and none was running."""
    tokenize_seconds: float = 0
    compute_seconds: float = 0
    """Time during which a batch with a window of the request was running."""
    reached_engine: bool = False
    """Whether the engine process received the request, and therefore writes its access line."""
    computed_until: float = 0
    """The monotonic time at which the request's latest batch ended, in the engine process."""

    def __post_init__(self) -> None:
        if self.request_id:
            truncated_id = self.request_id[:MAX_REQUEST_ID_CHARACTERS]
            self.request_id = _UNSAFE_ID_CHARACTER.sub("_", truncated_id)
        else:
            self.request_id = generate_request_id()
        if self.traceparent is not None:
            match = _TRACEPARENT_PATTERN.match(self.traceparent)
            self.traceparent = f"00{match[1]}" if match else None

    @property
    def trace_id(self) -> str | None:
        return self.traceparent and self.traceparent[3:35]

    def record_window(
        self, token_count: int, queued_at: float, start_time: float, end_time: float
    ) -> None:
        """Add a window that ran from `start_time` to `end_time`. Overlapping time counts once."""
        self.token_count += token_count
        if end_time > (computed_until := self.computed_until):
            self.queue_seconds += max(start_time - max(queued_at, computed_until), 0)
            self.compute_seconds += end_time - max(start_time, computed_until)
            self.computed_until = end_time


def format_traceparent(trace_id: int, span_id: int, flags: int) -> str:
    return f"00-{trace_id:032x}-{span_id:016x}-{flags:02x}"


def generate_request_id() -> str:
    """Return 32 random hexadecimal digits, without a system call."""
    return _id_generator.randbytes(16).hex()
