"""Encode requests and responses as Triton tensors. `docs/wire.md` specifies the format."""

import dataclasses
import json
import re
import struct
from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, Any, NamedTuple

import numpy as np

from latechunk.core.context import RequestContext
from latechunk.core.requests import (
    CHUNK_LIMIT_ADVICE,
    EmbedResponse,
    ModelInfo,
    Section,
    SectionResult,
    Task,
)
from latechunk.errors import ChunkLimitExceeded, LatechunkError
from latechunk.utils.array_types import Array
from latechunk.utils.serialization import Key, from_stored, get_stored_fields, to_stored
from latechunk_proxy.channel import MAX_ERROR_CHARACTERS
from latechunk_proxy.channel import RESTARTING_PREFIX as RESTARTING_PREFIX
from latechunk_proxy.inputs import MAX_REQUEST_BYTES as MAX_REQUEST_BYTES
from latechunk_proxy.inputs import MAX_REQUEST_TEXTS

MODEL_NAME = "latechunk"
"""The default name of a model in a repository."""
MODEL_NAME_PATTERN = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,127}")

API_KEY_HEADER = "authorization"
REQUEST_ID_HEADER = "x-request-id"
TRACEPARENT_HEADER = "traceparent"
FORWARDED_HEADERS = (API_KEY_HEADER, REQUEST_ID_HEADER, TRACEPARENT_HEADER)

INVALID_KEY_MESSAGE = "the API key is missing or wrong"
RATE_LIMITED_PREFIX = "rate limited:"
OVERLOADED_PREFIX = "overloaded:"
"""The message prefix of a request that was rejected because the queue is full."""

TICKET_PARAMETER = "ticket"
"""The request parameter that orders retries on a full queue's waitlist."""

MAX_REQUEST_SECTIONS = 4096

PACKED = "packed"
"""The request parameter that selects `pack_response`, and the name of its output tensor."""

USAGE_PARAMETER = "usage"
"""The request parameter that makes the packed response begin with a usage record."""
REQUEST_ID_OUTPUT = "request_id"

Tensors = Mapping[str, Array]

# Chunk count, `window_stats` row count, embedding_dim, vector itemsize, error message bytes.
_RECORD_HEADER = struct.Struct("<5q")
_LAYOUT_ROW = struct.Struct("<4q")  # text counts (before, target, after), and is_raw_text
_USAGE_RECORD = struct.Struct("<q3d64s")  # tokens; queue, tokenize and compute seconds; key name
_RETRY_AFTER_PATTERN = re.compile(r"Retry after (\d+\.\d+) seconds")
_REQUEST_ID_PATTERN = re.compile(r"(.*) \(request id (\S+)\)", re.DOTALL)
_WAITLIST_POSITION_PATTERN = re.compile(r"Waitlist position: (\d+)")
_INT64 = np.dtype(np.int64)
_VECTOR_DTYPES: dict[int, np.dtype[Any]] = {1: np.dtype(np.int8), 4: np.dtype(np.float32)}


@dataclasses.dataclass(frozen=True)
class Capacity:
    """A server's measured throughput and queue state."""

    batch_tokens: Annotated[int, Key("batch_tokens")]
    """The sum of the token budgets of its engines."""
    token_seconds: Annotated[float, Key("token_seconds")]
    """Seconds per token, at a sequence length of `long_window`."""
    wait_seconds: Annotated[dict[Task, float], Key("wait_seconds")]
    """The maximum expected queueing time of an admitted request, by task."""
    drain_seconds: Annotated[float, Key("drain_seconds")]
    """The estimated time to complete all admitted requests."""
    queries_only: Annotated[bool, Key("queries_only")] = False

    def compute_timeout(self, task: Task, token_count: float) -> float:
        """Return the timeout in seconds for a `task` request of `token_count` tokens."""
        return add_timeout_margin(self.wait_seconds[task] + token_count * self.token_seconds)


class ServerDescription(NamedTuple):
    info: ModelInfo
    capacity: Capacity


def add_timeout_margin(seconds: float) -> float:
    """Return the timeout for an operation with an expected duration of `seconds`.

    Queries have priority, and can slow documents fourfold.
    """
    return 10 + 5 * seconds


def format_waitlist_position(position: int) -> str:
    """Format the 1-based waitlist `position` for an `Overloaded` message."""
    return f"Waitlist position: {position}."


def parse_waitlist_position(message: str) -> int | None:
    """Return the waitlist position in the error `message`, or None if it has none."""
    match = _WAITLIST_POSITION_PATTERN.search(message)
    return int(match[1]) if match else None


def validate_model_name(name: str) -> str:
    """Return `name` if it is valid as a directory name, a label value and Triton's model name."""
    if not (isinstance(name, str) and MODEL_NAME_PATTERN.fullmatch(name)):
        raise LatechunkError(
            f"the model name {name!r:.200} must match {MODEL_NAME_PATTERN.pattern}: it is the "
            "--name of `latechunk deploy`"
        )
    return name


def format_retry_after(seconds: float) -> str:
    """Format `seconds` for a `RateLimited` message."""
    return f"Retry after {seconds:.3f} seconds."


def parse_retry_after(message: str) -> float:
    """Return the seconds in the `RateLimited` `message`."""
    match = _RETRY_AFTER_PATTERN.search(message)
    return float(match[1]) if match else 1


def append_request_id(message: str, request_id: str) -> str:
    """Return the error `message` with `request_id`, truncating it so that the proxy does not."""
    suffix = f" (request id {request_id})"
    return message[: MAX_ERROR_CHARACTERS - len(suffix)] + suffix


def split_request_id(message: str) -> tuple[str, str | None]:
    """Invert `append_request_id`. An error that is not the engine's has no id."""
    match = _REQUEST_ID_PATTERN.fullmatch(message)
    return (match[1], match[2]) if match else (message, None)


def validate_request_size(tensors: Tensors) -> int:
    """Check the request `tensors` against the size limits, without decoding them.

    Returns:
        The size of the texts in bytes, plus one per text.
    """
    if "texts" not in tensors:
        raise LatechunkError("the input tensor 'texts' is missing")
    texts = tensors["texts"]
    _validate_limit(len(texts), MAX_REQUEST_TEXTS, "texts")
    section_count = (
        len(tensors["layout"]) // _LAYOUT_ROW.size if "layout" in tensors else len(texts)
    )
    _validate_limit(section_count, MAX_REQUEST_SECTIONS, "documents or queries")
    return _validate_limit(sum(map(len, texts)), MAX_REQUEST_BYTES, "bytes") + len(texts)


def encode_sections(sections: Sequence[Section]) -> Tensors:
    """Encode `sections` as the `texts` and `layout` input tensors."""
    texts = (
        text
        for section in sections
        for group in (section.context_before, section.texts, section.context_after)
        for text in group
    )
    rows = [
        _LAYOUT_ROW.pack(
            len(section.context_before),
            len(section.texts),
            len(section.context_after),
            section.is_raw_text,
        )
        for section in sections
    ]
    return {"texts": _encode_strings(texts), "layout": np.frombuffer(b"".join(rows), np.uint8)}


def decode_sections(tensors: Tensors) -> list[Section | LatechunkError]:
    """Decode each section of `tensors`, or an error for one that is not UTF-8.

    Without a layout, each text is a raw document or a query. An invalid layout raises.
    """
    texts = tensors["texts"].tolist()
    sections: list[Section | LatechunkError] = []
    end = 0
    for before_count, target_count, after_count, is_raw_text in _decode_layout(tensors, len(texts)):
        start, end = end, end + before_count + target_count + after_count
        try:
            decoded = [_decode_text(texts[index], index) for index in range(start, end)]
        except LatechunkError as error:
            sections.append(error)
        else:
            target_end = before_count + target_count
            before, after = decoded[:before_count], decoded[target_end:]
            sections.append(
                Section(decoded[before_count:target_end], bool(is_raw_text), before, after)
            )
    return sections


def _decode_layout(tensors: Tensors, text_count: int) -> list[tuple[int, ...]]:
    if (layout := tensors.get("layout")) is None:
        return [(0, 1, 0, 1)] * text_count
    if len(layout) % _LAYOUT_ROW.size:
        raise LatechunkError(
            f"the layout has {len(layout):,} bytes, and must have {_LAYOUT_ROW.size} per section"
        )
    rows = list(_LAYOUT_ROW.iter_unpack(layout.tobytes()))
    if min(map(min, rows), default=0) < 0 or sum(sum(row[:3]) for row in rows) != text_count:
        raise LatechunkError(f"the layout's counts must add up to text_count={text_count}")
    return rows


def encode_response(response: EmbedResponse) -> Tensors:
    """Encode `response` with one output tensor per field."""
    counts = [
        (len(result.chunk_lengths), len(result.window_stats))
        if isinstance(result, SectionResult)
        else (0, 0)
        for result in response
    ]
    tensors = {
        "counts": np.array(counts, np.int64).reshape(-1, 2),
        "errors": _encode_strings(
            "" if isinstance(result, SectionResult) else str(result) for result in response
        ),
    }
    if results := [result for result in response if isinstance(result, SectionResult)]:
        vectors = np.concatenate([result.vectors for result in results])
        tensors[f"vectors_{vectors.dtype}"] = vectors
        tensors["lengths"] = np.concatenate([result.chunk_lengths for result in results])
        tensors["parts"] = np.concatenate([result.window_stats for result in results])
    return tensors


def pack_response(response: EmbedResponse, context: RequestContext | None = None) -> Tensors:
    """Encode `response` as one tensor, after the usage record of `context` if that is given.

    Triton's per-tensor cost dominates a single query.
    """
    buffers = [_pack_usage(context)] if context else []
    for result in response:
        if isinstance(result, SectionResult):
            vectors = result.vectors
            sizes = len(vectors), len(result.window_stats), vectors.shape[1], vectors.itemsize, 0
            payload = [
                result.chunk_lengths.tobytes(),
                result.window_stats.tobytes(),
                vectors.tobytes(),
            ]
        else:
            payload = [str(result).encode()]
            sizes = 0, 0, 0, 0, len(payload[0])
        buffers += [_RECORD_HEADER.pack(*sizes), *payload, bytes(-len(payload[-1]) % 8)]
    return {PACKED: np.frombuffer(b"".join(buffers), np.uint8)}


def _pack_usage(context: RequestContext) -> bytes:
    seconds = context.queue_seconds, context.tokenize_seconds, context.compute_seconds
    return _USAGE_RECORD.pack(context.token_count, *seconds, (context.key_name or "").encode())


def _unpack_usage(packed: Array, context: RequestContext) -> Array:
    """Copy the usage record into `context`, and return the rest of `packed`."""
    context.token_count, *seconds, key_name = _USAGE_RECORD.unpack_from(packed.data)
    context.queue_seconds, context.tokenize_seconds, context.compute_seconds = seconds
    context.key_name = key_name.rstrip(b"\0").decode()
    return packed[_USAGE_RECORD.size :]


def _decode_error(encoded_message: bytes) -> LatechunkError:
    """Restore the type of a section's error, of which only the message is on the wire."""
    message = encoded_message.decode()
    error_type = ChunkLimitExceeded if message.endswith(CHUNK_LIMIT_ADVICE) else LatechunkError
    return error_type(message)


def _unpack_response(packed: Array) -> EmbedResponse:
    response: EmbedResponse = []
    offset = 0
    while offset < len(packed):
        sizes = _RECORD_HEADER.unpack_from(packed.data, offset)
        chunk_count, window_count, embedding_dim, itemsize, error_size = sizes
        offset += _RECORD_HEADER.size
        if min(sizes) < 0 or offset + error_size > len(packed):
            raise ValueError(f"invalid record header {sizes}")
        if itemsize:
            arrays: list[Array] = []
            for shape, dtype in (
                ((chunk_count,), _INT64),
                ((window_count, 3), _INT64),
                ((chunk_count, embedding_dim), _VECTOR_DTYPES[itemsize]),
            ):
                arrays.append(np.ndarray(shape, dtype, packed.data, offset))
                offset += arrays[-1].nbytes
            chunk_lengths, window_stats, vectors = arrays
            response.append(SectionResult(vectors, chunk_lengths, window_stats))
        else:
            response.append(_decode_error(packed[offset : offset + error_size].tobytes()))
            offset += error_size
        offset += -offset % 8
    return response


def decode_response(tensors: Tensors, context: RequestContext | None = None) -> EmbedResponse:
    """Decode `tensors`, packed or not. Servers of earlier releases ignore `packed`.

    If the request had `USAGE_PARAMETER`, `context` is required and receives the usage record.
    """
    if (packed := tensors.get(PACKED)) is not None:
        try:
            return _unpack_response(_unpack_usage(packed, context) if context else packed)
        except (KeyError, TypeError, ValueError, struct.error) as cause:
            raise LatechunkError(f"the server's packed response is malformed: {cause!r}") from cause
    response: EmbedResponse = []
    chunk_rows = window_rows = slice(0, 0)
    for (chunk_count, window_count), error in zip(
        tensors["counts"], tensors["errors"], strict=True
    ):
        chunk_rows = slice(chunk_rows.stop, chunk_rows.stop + chunk_count)
        window_rows = slice(window_rows.stop, window_rows.stop + window_count)
        if error:
            response.append(_decode_error(error))
        else:
            vectors = tensors["vectors_int8" if "vectors_int8" in tensors else "vectors_float32"]
            response.append(
                SectionResult(
                    vectors[chunk_rows],
                    tensors["lengths"][chunk_rows],
                    tensors["parts"][window_rows],
                )
            )
    return response


def encode_description(info: ModelInfo, capacity: Capacity) -> Tensors:
    """Encode `info` and `capacity` as the JSON output of a `describe` request."""
    fields = to_stored(info) | {"long_window": info.long_window}
    return {"info": _encode_strings([json.dumps(fields | to_stored(capacity))])}


def decode_description(tensors: Tensors) -> ServerDescription:
    """Decode the `describe` output `tensors`, ignoring fields that a newer server adds."""
    fields = json.loads(tensors["info"][0])
    info, capacity = (
        {key: fields[key] for key in get_stored_fields(dataclass_type) if key in fields}
        for dataclass_type in (ModelInfo, Capacity)
    )
    return ServerDescription(from_stored(ModelInfo, info), from_stored(Capacity, capacity))


def encode_request_id(request_id: str) -> Tensors:
    return {REQUEST_ID_OUTPUT: _encode_strings([request_id])}


def _validate_limit(count: int, limit: int, unit: str) -> int:
    if count > limit:
        raise LatechunkError(f"the request has {count:,} {unit}, and the limit is {limit:,}")
    return count


def _encode_strings(texts: Iterable[str]) -> Array:
    # An object array: numpy's own string types drop trailing NULs.
    return np.array([text.encode() for text in texts], dtype=object)


def _decode_text(text: bytes, index: int) -> str:
    try:
        return text.decode()
    except UnicodeDecodeError as error:
        raise LatechunkError(f"text {index} is not UTF-8 at byte {error.start}") from None
