import marshal
import socket
import struct
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from fuzzing import corrupt_bytes, limit_resources
from latechunk_proxy.channel import Channel, ChannelClosedError, ProtocolError

TENSORS = {
    "bytes": np.array([b"a\0", b"", b"\xff\xfe", b"\0"], object),
    "no bytes": np.array([], object),
    "no rows": np.zeros((0, 4), np.int64),
    "strided": np.arange(12, dtype=np.int8).reshape(3, 4)[:, ::2],
    "larger than the socket buffer": np.random.default_rng(0).random((1000, 768), np.float32),
}


@pytest.fixture
def sockets():
    left, right = socket.socketpair()
    with left, right:
        yield left, right


def test_channel_preserves_messages_from_concurrent_senders(sockets):
    sender, receiver = map(Channel, sockets)
    with ThreadPoolExecutor(4) as pool:
        for index in range(8):
            pool.submit(sender.send, {"id": index, "text": "é\udc80"}, TENSORS)
        messages = [receiver.receive() for _ in range(8)]
    assert sorted(header["id"] for header, _ in messages) == list(range(8))
    for header, tensors in messages:
        assert header["text"] == "é\udc80"
        for name, expected in TENSORS.items():
            np.testing.assert_array_equal(tensors[name], expected, strict=True)


@pytest.mark.parametrize("byte_count", [0, 3, 20])
def test_channel_reports_truncated_message_as_closed(sockets, byte_count):
    left, right = sockets
    Channel(left).send({"type": "response"}, {"bytes": TENSORS["bytes"]})
    right.sendall(right.recv(4096)[:byte_count])
    right.close()
    with pytest.raises(ChannelClosedError):
        Channel(left).receive()


def test_channel_receive_times_out(sockets):
    channel = Channel(sockets[0])
    channel.set_receive_timeout(1)
    with pytest.raises(TimeoutError):
        channel.receive()


def encode_frame(content):
    message = marshal.dumps(content, 2)
    return struct.pack("<Q", len(message) + 4) + message + struct.pack("<I", zlib.crc32(message))


def receive_frame(frame):
    left, right = socket.socketpair()
    with left, right, limit_resources(max_bytes=2**25):
        left.sendall(frame)
        left.close()
        try:
            return Channel(right).receive()
        except (ChannelClosedError, ProtocolError) as error:
            return error


FRAME = encode_frame(({"id": 7}, {"texts": ("|O", (2,), [b"a", b"bc"])}))
VALUES = st.recursive(
    st.none() | st.integers() | st.binary(max_size=16) | st.text(max_size=3),
    lambda values: st.lists(values, max_size=3) | st.tuples(values, values),
    max_leaves=4,
)
SHAPES = st.lists(st.sampled_from([-1, 0, 1, 2, 2**61, 2**64]), max_size=3).map(tuple)
DTYPES = st.sampled_from(["|O", "|u1", "<i8", "<f4", "V0", "unknown"])


@given(corrupt_bytes(FRAME))
@example(FRAME)
@example(struct.pack("<Q", 2**30) + FRAME[8:])
@example(FRAME.replace(b"[\2\0\0\0", b"[\xff\xff\xff\x7f"))  # a list of 2**31 - 1 items
def test_channel_delivers_no_corrupt_message(frame):
    result = receive_frame(frame)
    if frame.startswith(FRAME):
        assert (result[0], result[1]["texts"].tolist()) == ({"id": 7}, [b"a", b"bc"])
    else:
        assert isinstance(result, Exception)


@given(st.just({}) | VALUES, st.tuples(DTYPES, SHAPES, VALUES) | VALUES)
@example({}, ("|O", (1,), b"pointers"))
def test_channel_rejects_malformed_message_with_valid_checksum(header, tensor):
    result = receive_frame(encode_frame((header, {"tensor": tensor})))
    if not isinstance(result, ProtocolError):
        assert result[0] == {}
        assert not result[1]["tensor"].dtype.hasobject or isinstance(tensor[2], list)


def test_channel_carries_message_larger_than_one_read(sockets):
    expected = np.arange(2**21 + 1000)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(Channel(sockets[0]).send, {}, {"large": expected})
        np.testing.assert_array_equal(Channel(sockets[1]).receive()[1]["large"], expected)
