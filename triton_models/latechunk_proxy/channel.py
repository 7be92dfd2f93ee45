"""The protocol between the proxy and the engine process, over a Unix socket pair.

A message is its length, a header and tensors in `marshal` format, and their CRC-32: `marshal`
trusts the sizes in its input, so it must never see a corrupt one. By the header's `type`:

    to the engine     load, request, cancel
    to the proxy      ready, response, heartbeat, failure

A deployed proxy outlives upgrades of the engine, so a new header field must be optional.
"""

import marshal
import select
import socket
import struct
import threading
import zlib
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

PROTOCOL_VERSION = 2

ENGINE_COMMAND_VARIABLE = "LATECHUNK_ENGINE_COMMAND"
RESTARTING_PREFIX = "restarting:"
"""Begins the message of an UNAVAILABLE status while the proxy restarts the engine."""
LOG_PREFIX = "latechunk: "
"""Begins the proxy's lines in Triton's log."""
FATAL_PREFIX = f"{LOG_PREFIX}fatal: "
MAX_ERROR_CHARACTERS = 600  # percent-encoded, it still fits gRPC's 8 KiB of metadata

Header = dict[str, Any]
Tensors = Mapping[str, NDArray[Any]]

_MESSAGE_LENGTH = struct.Struct("<Q")
_CHECKSUM = struct.Struct("<I")
_MAX_MESSAGE_BYTES = 2**31 - 2**16  # what a gRPC message can carry
_READ_BYTES = 2**24
_MARSHAL_VERSION = 2  # every Python 3 reads it; unlike JSON, it carries bytes without a conversion
_BUFFER_BYTES = 2**16


MetricUpdate = tuple[str, str, Literal["COUNTER", "GAUGE"], dict[str, str], float]
"""The name, description, kind and labels, and a counter's increment or a gauge's new value."""


class ChannelClosedError(Exception):
    """The peer has closed the socket, or `shut_down` was called."""


class ProtocolError(Exception):
    """A message is too large, corrupt or malformed."""


class Channel:
    """Any thread may send; one thread receives."""

    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection
        self._reader = connection.makefile("rb", _BUFFER_BYTES)
        self._send_lock = threading.Lock()

    def send(self, header: Header, tensors: Tensors | None = None) -> None:
        """Send one message. If the peer has closed the socket, only `receive` reports it.

        `header` must hold only built-in types, without subclasses.

        Raises:
            ProtocolError: The message is too large. Nothing was sent.
        """
        encoded_tensors = {name: _encode_tensor(array) for name, array in (tensors or {}).items()}
        message = marshal.dumps((header, encoded_tensors), _MARSHAL_VERSION)
        length = _MESSAGE_LENGTH.pack(_validate_length(len(message) + _CHECKSUM.size))
        buffers = [length, message, _CHECKSUM.pack(zlib.crc32(message))]
        # For a small message, a copy costs less than a second system call and wake-up.
        if len(message) < _BUFFER_BYTES:
            buffers = [b"".join(buffers)]
        with self._send_lock, suppress(OSError):
            for buffer in buffers:
                self._socket.sendall(buffer, socket.MSG_NOSIGNAL)

    def receive(self) -> tuple[Header, Tensors]:
        """Return the next message. Its numeric tensors are read-only.

        Raises:
            ChannelClosedError: At the end of the stream, also in the middle of a message.
            ProtocolError: The message is invalid. The stream is then unusable.
            TimeoutError: The receive timeout expired.
        """
        [length] = _MESSAGE_LENGTH.unpack(self._read_exactly(_MESSAGE_LENGTH.size))
        message = self._read_message(_validate_length(length))
        content, checksum = message[: -_CHECKSUM.size], message[-_CHECKSUM.size :]
        if _CHECKSUM.pack(zlib.crc32(content)) != checksum:
            raise ProtocolError(
                f"a message is corrupt, or not of protocol version {PROTOCOL_VERSION}. If "
                "latechunk was upgraded, run `latechunk deploy` again"
            )
        try:
            header, encoded_tensors = marshal.loads(content)
            if not isinstance(header, dict):
                raise TypeError(f"its header is {type(header).__name__}")
            return header, {name: _decode_tensor(*item) for name, item in encoded_tensors.items()}
        except (AttributeError, EOFError, OverflowError, TypeError, ValueError) as error:
            raise ProtocolError(f"a message is malformed: {error}") from error

    def set_receive_timeout(self, seconds: int) -> None:
        # `socket.settimeout` would add a poll to every call, and limit sends too.
        timeval = struct.pack("ll", seconds, 0)
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, timeval)

    def wait_until_closed(self) -> None:
        """Block until the peer closes the socket, without consuming a message."""
        poller = select.poll()
        poller.register(self._socket, select.POLLRDHUP)
        poller.poll()

    def shut_down(self) -> None:
        """End the stream for both peers, which unblocks their `send` and `receive`."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.shut_down()
        with self._send_lock:  # a concurrent send must not write to a reused descriptor
            self._reader.close()
            self._socket.close()

    def _read_message(self, length: int) -> memoryview:
        """Read `length` bytes. Memory follows what arrives, since `length` may be corrupt."""
        if length <= _READ_BYTES:
            return memoryview(self._read_exactly(length))
        message = bytearray()
        while len(message) < length:
            message += self._read_exactly(min(length - len(message), _READ_BYTES))
        return memoryview(message)

    def _read_exactly(self, size: int) -> bytes:
        try:
            data: bytes | None = self._reader.read(size)
        except ConnectionError as error:
            raise ChannelClosedError from error
        if data is None:
            raise TimeoutError
        if len(data) < size:
            raise ChannelClosedError
        return data


def _validate_length(length: int) -> int:
    if not _CHECKSUM.size <= length <= _MAX_MESSAGE_BYTES:
        raise ProtocolError(f"a message has {length:,} bytes; the limit is {_MAX_MESSAGE_BYTES:,}")
    return length


def _encode_tensor(array: NDArray[Any]) -> tuple[str, tuple[int, ...], Any]:
    """Return the dtype, the shape, and a buffer or, for a BYTES tensor, a list of elements."""
    flat = array.ravel()
    return array.dtype.str, array.shape, flat.tolist() if flat.dtype.hasobject else flat.data


def _decode_tensor(dtype: str, shape: tuple[int, ...], data: bytes | list[bytes]) -> NDArray[Any]:
    if isinstance(data, list):
        return np.array(data, object).reshape(shape)
    return np.frombuffer(data, dtype).reshape(shape)
