"""Helpers for property tests of parsers."""

import signal
import tracemalloc
from contextlib import contextmanager

import pytest
from hypothesis import strategies as st


@contextmanager
def limit_resources(max_bytes=2**24, max_cpu_seconds=20):
    """Fail if the block's peak allocation exceeds `max_bytes`, and interrupt an endless loop."""

    def fail_on_timeout(*_):
        pytest.fail(f"the block used more than max_cpu_seconds={max_cpu_seconds}")

    previous_handler = signal.signal(signal.SIGVTALRM, fail_on_timeout)
    signal.setitimer(signal.ITIMER_VIRTUAL, max_cpu_seconds)
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] <= max_bytes
    finally:
        tracemalloc.stop()
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, previous_handler)


def corrupt_bytes(data):
    """Return a strategy that overwrites, inserts or deletes up to three ranges of `data`."""

    def apply_edits(edits):
        result = bytearray(data)
        for offset, length, replacement in edits:
            result[offset : offset + (len(replacement) if length is None else length)] = replacement
        return bytes(result)

    replacements = st.binary(max_size=8) | st.sampled_from([b"\xff" * 8, b"\xff\xff\xff\x7f"])
    edit = st.tuples(st.integers(0, len(data)), st.none() | st.integers(0, len(data)), replacements)
    return st.lists(edit, min_size=1, max_size=3).map(apply_edits)
