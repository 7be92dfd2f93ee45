import pytest

from latechunk_proxy.supervisor import compute_backoff


@pytest.mark.parametrize(
    ("restart_count", "expected_seconds"), [(0, 0.5), (1, 1), (5, 16), (6, 30), (1024, 30)]
)
def test_backoff_doubles_up_to_limit(restart_count, expected_seconds):
    assert compute_backoff(restart_count) == expected_seconds
