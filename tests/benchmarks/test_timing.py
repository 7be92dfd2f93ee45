"""The timing helpers, on a fake clock."""

import pytest

from latechunk_bench import timing


def test_timer_stores_duration_of_block():
    with timing.Timer(iter([9, 10, 11, 12.5]).__next__) as timer:
        assert timer.elapsed_seconds == 1
    assert timer.seconds == 2.5


@pytest.mark.parametrize(
    ("min_repeats", "min_total_seconds", "expected"), [(2, 0, 3), (3, 7, 2), (1, 9.5, 1)]
)
def test_measure_min_seconds_repeats_until_both_minimums_are_met(
    monkeypatch, min_repeats, min_total_seconds, expected
):
    durations = iter([3, 4, 2, 1, 0.5])
    monkeypatch.setattr(timing, "measure_seconds", lambda _: next(durations))
    assert timing.measure_min_seconds(print, min_repeats, min_total_seconds) == expected
