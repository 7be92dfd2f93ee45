import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from fuzzing import corrupt_bytes, limit_resources
from latechunk import LatechunkError, protocol
from latechunk.core.requests import Section, SectionResult


def create_result(chunk_count, dtype):
    vectors = np.arange(5 * chunk_count).astype(dtype).reshape(chunk_count, 5)
    window_stats = np.array([[chunk_count, 9, 1]] if chunk_count else [], np.int64).reshape(-1, 3)
    return SectionResult(vectors, np.arange(chunk_count), window_stats)


@pytest.mark.parametrize("dtype", [np.int8, np.float32])
@pytest.mark.parametrize("encode", [protocol.encode_response, protocol.pack_response])
def test_response_round_trips(encode, dtype):
    first, empty, last = (create_result(chunk_count, dtype) for chunk_count in (3, 0, 1))
    decoded = protocol.decode_response(encode([first, LatechunkError("é failed"), empty, last]))
    assert repr(decoded.pop(1)) == "LatechunkError('é failed')"
    for actual, expected in zip(decoded, [first, empty, last], strict=True):
        for name, array in vars(expected).items():
            np.testing.assert_array_equal(getattr(actual, name), array, strict=True)
    assert protocol.decode_response(encode([])) == []


def test_packed_response_has_documented_layout():
    packed = protocol.pack_response([create_result(1, np.int8), LatechunkError("no")])["packed"]
    result = np.array([1, 1, 5, 1, 0, 0, 1, 9, 1], "<i8").tobytes() + b"\0\1\2\3\4\0\0\0"
    error = np.array([0, 0, 0, 0, 2], "<i8").tobytes() + b"no\0\0\0\0\0\0"
    assert packed.tobytes() == result + error


TEXT_LISTS = st.lists(st.text(max_size=5), max_size=3)
SECTIONS = st.lists(
    st.builds(Section, TEXT_LISTS, st.booleans(), TEXT_LISTS, TEXT_LISTS), max_size=4
)
REQUEST = protocol.encode_sections([Section(["a", "é"], False, ["b"], ["c"]), Section(["d"], True)])
PACKED_RESPONSE = protocol.pack_response(
    [create_result(2, np.float32), LatechunkError("no"), create_result(1, np.int8)]
)["packed"].tobytes()


@given(SECTIONS)
def test_sections_round_trip(sections):
    assert protocol.decode_sections(protocol.encode_sections(sections)) == sections


@given(corrupt_bytes(REQUEST["layout"].tobytes()))
@example(np.array([[2**63 - 1, 2**63 - 1, 7, 0]]).tobytes())  # the sum wraps to 5 in int64
@example(np.array([[-1, 6, 0, 0]]).tobytes())
def test_corrupt_layout_is_rejected_or_covers_each_text_once(layout):
    with limit_resources():
        try:
            sections = protocol.decode_sections(
                REQUEST | {"layout": np.frombuffer(layout, np.uint8)}
            )
        except LatechunkError:
            return
    actual = [
        text
        for section in sections
        for text in (*section.context_before, *section.texts, *section.context_after)
    ]
    assert actual == ["b", "a", "é", "c", "d"]


@given(corrupt_bytes(PACKED_RESPONSE))
@example(np.array([0, 0, 0, 0, -40]).tobytes())  # the offset would never advance
def test_corrupt_packed_response_is_rejected_or_stays_in_bounds(packed):
    with limit_resources():
        try:
            response = protocol.decode_response({"packed": np.frombuffer(packed, np.uint8)})
        except LatechunkError:
            return
    results = [result for result in response if isinstance(result, SectionResult)]
    assert sum(result.vectors.nbytes for result in results) <= len(packed)
    assert all(len(result.vectors) == len(result.chunk_lengths) for result in results)
