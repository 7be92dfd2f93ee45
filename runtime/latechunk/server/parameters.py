"""The parameters of a request to the model. `docs/wire.md` describes them."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, get_args

from latechunk import protocol
from latechunk.core.literals import ChunkSize
from latechunk.core.requests import (
    MAX_REQUEST_CHUNKS,
    EmbeddingParams,
    ModelInfo,
    PrefixOverride,
    Task,
    validate_range,
)
from latechunk.errors import LatechunkError

_PARAMETER_TYPES: dict[str, tuple[type, ...]] = {
    "task": (str,),
    "dimensions": (int,),
    "window": (int,),
    "chunk_size": (int, str),
    "max_chunks": (int,),
    "prefix": (str,),
    "fingerprint": (str,),
    protocol.PACKED: (bool,),
    protocol.TICKET_PARAMETER: (int,),
}
_TRITON_HTTP_PARAMETER = "binary_data_output"


def validate_parameters(parameters: Mapping[str, Any]) -> None:
    """Reject unknown names and wrong types in `parameters`: they would select a default."""
    for name, value in parameters.items():
        if types := _PARAMETER_TYPES.get(name):
            if type(value) not in types:
                expected = " or ".join(expected_type.__name__ for expected_type in types)
                raise LatechunkError(f"the parameter {name}={value!r:.100} must be {expected}")
        # Triton's forward pattern matches part of a header's name, as in `proxy-authorization`.
        elif protocol.API_KEY_HEADER not in name and name != _TRITON_HTTP_PARAMETER:
            raise LatechunkError(
                f"the parameter {name!r:.100} is unknown: use {', '.join(_PARAMETER_TYPES)}"
            )


def resolve_request_params(
    info: ModelInfo,
    task: Task,
    dimensions: int | None,
    window: int | None,
    chunk_size: ChunkSize | None,
    max_chunks: int | None,
    prefix: PrefixOverride | None = None,
) -> EmbeddingParams:
    """Return `info.resolve_params` with `max_chunks` and `prefix`.

    `chunk_size` may exceed `max_window`: Voyage's adapters send 32,000 to get one vector per text.
    Such a chunk takes several windows.
    """
    if isinstance(chunk_size, int) and chunk_size > info.max_window:
        params = info.resolve_params(task, dimensions, window)
        params = replace(params, chunk_size=min(chunk_size, protocol.MAX_REQUEST_BYTES))
    else:
        params = info.resolve_params(task, dimensions, window, chunk_size)
    if prefix is not None:
        if prefix not in get_args(PrefixOverride):
            raise LatechunkError(f"prefix={prefix!r:.100} must be none or query")
        params = replace(params, prefix=prefix)
    if max_chunks is None:
        return params
    return replace(
        params, max_chunks=validate_range("max_chunks", max_chunks, 1, MAX_REQUEST_CHUNKS)
    )
