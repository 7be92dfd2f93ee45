"""Bound what a request costs the proxy, which handles it before the engine checks its API key."""

import struct
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

MAX_REQUEST_BYTES = 64 * 2**20
MAX_REQUEST_TEXTS = 2**20
MAX_PARAMETER_CHARACTERS = 2**16

_ELEMENT_LENGTH = struct.Struct("<I")
_MAX_TENSOR_BYTES = MAX_REQUEST_BYTES + _ELEMENT_LENGTH.size * MAX_REQUEST_TEXTS


class _RejectedTensor:
    """Carries `reason` to `find_input_error` as a scalar. An exception would abort the backend."""

    def __init__(self, reason: str) -> None:
        self._reason = reason

    def reshape(self, _shape: object) -> NDArray[Any]:
        return np.array(self._reason, object)


def deserialize_texts(buffer: NDArray[np.uint8]) -> NDArray[Any] | _RejectedTensor:
    """Decode the BYTES tensor in `buffer`, whose framing Triton has checked, up to the limits."""
    if buffer.size > _MAX_TENSOR_BYTES:
        return _RejectedTensor(_describe_excess_bytes(buffer.size))
    data, offset = buffer.tobytes(), 0
    texts: list[bytes] = []
    while offset < len(data):
        if len(texts) == MAX_REQUEST_TEXTS:
            return _RejectedTensor(f"the request exceeds the limit of {MAX_REQUEST_TEXTS:,} texts")
        start = offset + _ELEMENT_LENGTH.size
        offset = start + _ELEMENT_LENGTH.unpack_from(data, offset)[0]
        texts.append(data[start:offset])
    return np.array(texts, object)


def find_input_error(inputs: Mapping[str, NDArray[Any]], parameters: str) -> str | None:
    """Return why the request is too large to forward, or None."""
    if len(parameters) > MAX_PARAMETER_CHARACTERS:
        return f"the parameters exceed the limit of {MAX_PARAMETER_CHARACTERS:,} characters"
    for array in inputs.values():
        if not array.ndim:
            return str(array.item())
        if array.nbytes > _MAX_TENSOR_BYTES:
            return _describe_excess_bytes(array.nbytes)
    return None


def _describe_excess_bytes(byte_count: int) -> str:
    return f"an input has {byte_count:,} bytes, and the limit is {MAX_REQUEST_BYTES:,}"
