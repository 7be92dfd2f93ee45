from types import SimpleNamespace

import pytest

from latechunk import RateLimited
from latechunk.server.auth import ApiKey
from latechunk.server.backend.rate_limit import RateLimiter

KEY = ApiKey("a", tokens_per_minute=600)


@pytest.fixture
def clock():
    return SimpleNamespace(now=0)


@pytest.fixture
def limiter(clock):
    return RateLimiter(lambda: clock.now)


def get_retry_after(limiter, key=KEY):
    with pytest.raises(RateLimited) as error:
        limiter.charge_tokens(key, 1)
    return error.value.retry_after_seconds


def test_request_above_limit_is_admitted_and_leaves_debt(limiter, clock):
    limiter.charge_tokens(KEY, 1000)
    assert get_retry_after(limiter) == 40
    limiter.charge_tokens(ApiKey("b", 600), 1)
    clock.now = 39
    assert get_retry_after(limiter) == 1
    clock.now = 40.001
    limiter.charge_tokens(KEY, 1)


def test_computed_tokens_replace_estimate(limiter):
    limiter.settle_tokens(KEY, limiter.charge_tokens(KEY, 5000), 0)
    limiter.settle_tokens(KEY, limiter.charge_tokens(KEY, 10), 700)
    assert get_retry_after(limiter) == 10


def test_idle_time_saves_at_most_one_minute_of_tokens(limiter, clock):
    limiter.charge_tokens(KEY, 1)
    clock.now = 3600
    limiter.charge_tokens(KEY, 610)
    assert get_retry_after(limiter) == 1


def test_changed_limit_applies_to_existing_usage(limiter):
    limiter.charge_tokens(KEY, 500)
    assert get_retry_after(limiter, ApiKey("a", 250)) == 60
    assert limiter.charge_tokens(ApiKey("a"), 10**9) == 0
