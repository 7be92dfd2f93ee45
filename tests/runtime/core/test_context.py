import pytest

from latechunk.core.context import RequestContext

TRACE_ID, SPAN_ID = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"


@pytest.mark.parametrize(
    ("traceparent", "is_valid"),
    [
        (f"00-{TRACE_ID}-{SPAN_ID}-01", True),
        (f"01-{TRACE_ID}-{SPAN_ID}-01-a-later-version", True),
        (f"ff-{TRACE_ID}-{SPAN_ID}-01", False),
        (f"00-{'0' * 32}-{SPAN_ID}-01", False),
        (f"00-{TRACE_ID.upper()}-{SPAN_ID}-01", False),
        ("any text", False),
    ],
)
def test_only_valid_traceparent_is_kept(traceparent, is_valid):
    expected = f"00-{TRACE_ID}-{SPAN_ID}-01" if is_valid else None
    assert RequestContext(traceparent=traceparent).traceparent == expected


def test_overlapping_windows_count_their_time_once():
    context = RequestContext()
    for start_time, end_time in (1, 3), (1, 3), (2, 4), (7, 8):
        context.record_window(10, 0, start_time, end_time)
    assert (context.token_count, context.queue_seconds, context.compute_seconds) == (40, 4, 4)
