"""`RetryPolicy` over a real `LoadBalancer`, with a fake clock and fake connections."""

import itertools

import numpy as np
import pytest

from latechunk import LatechunkError, Overloaded, RateLimited, Unavailable, protocol
from latechunk.client.connection import TritonRequest
from latechunk.client.retry import RetryPolicy, RetryState

pytestmark = pytest.mark.usefixtures("max_jitter")

EMPTY_RESPONSE = protocol.pack_response([])
ATTEMPT_TIMEOUT = 30
MAX_RETRY_DELAY = 3  # the maximum backoff, times the maximum jitter


def create_policy(cluster, dns_records=("a",), timeout=None, retry_seconds=None):
    balancer = cluster.create_balancer(dns_records)
    return RetryPolicy(balancer, timeout, retry_seconds, clock=cluster.clock)


def start_request(policy, character_count=1):
    return policy.start_request(
        RetryState(TritonRequest("model", {}, {}, "id-1"), character_count, ATTEMPT_TIMEOUT)
    )


def create_waitlist_error(position):
    return Overloaded(protocol.format_waitlist_position(position))


def list_send_times(cluster):
    return [attempt.send_time - cluster.attempts[0].send_time for attempt in cluster.attempts]


@pytest.mark.parametrize(("select_jitter", "factor"), [(min, 0.5), (max, 1.5)])
def test_retry_delay_doubles_within_jitter_bounds(
    cluster, clock, monkeypatch, select_jitter, factor
):
    monkeypatch.setattr("random.uniform", select_jitter)
    cluster.respond = lambda _: Unavailable() if len(cluster.attempts) <= 8 else EMPTY_RESPONSE
    response = start_request(create_policy(cluster))
    clock.advance_time(60)
    assert response.result(0) == []
    expected = factor * np.array([0.05, 0.1, 0.2, 0.4, 0.8, 1.6, 2, 2])
    np.testing.assert_allclose(np.diff(list_send_times(cluster)), expected)


def test_request_fails_over_without_delay(cluster, clock, log_events):
    response = start_request(create_policy(cluster, ["a", "b"]))
    cluster.attempts[0].future.set_exception(Unavailable())
    clock.advance_time(0)
    first, second = cluster.attempts
    assert first.address != second.address
    assert [(name, fields["request_id"], fields["replica"]) for name, fields in log_events] == [
        ("retry", "id-1", first.address),
        ("failover", "id-1", second.address),
    ]
    second.future.set_result(EMPTY_RESPONSE)
    assert response.result(0) == []


@pytest.mark.parametrize(
    ("error", "retry_seconds"), [(LatechunkError("invalid"), None), (Overloaded("full"), 0)]
)
def test_request_is_sent_once_if_invalid_or_without_budget(cluster, clock, error, retry_seconds):
    cluster.respond = lambda _: error
    response = start_request(create_policy(cluster, ["a", "b"], retry_seconds=retry_seconds))
    clock.advance_time(100)
    assert response.exception(0) is error
    assert len(cluster.attempts) == 1


@pytest.mark.parametrize(("retry_seconds", "expected_budget"), [(10, 10), (None, 60)])
def test_request_raises_last_error_when_budget_expires(
    cluster, clock, retry_seconds, expected_budget
):
    cluster.respond = lambda _: Unavailable(len(cluster.attempts))
    response = start_request(create_policy(cluster, retry_seconds=retry_seconds))
    clock.advance_time(1000)
    assert response.exception(0).args == (len(cluster.attempts),)
    assert list_send_times(cluster)[-2] < expected_budget <= list_send_times(cluster)[-1]


def test_budget_resets_while_earlier_request_is_in_flight(cluster, clock):
    policy = create_policy(cluster, retry_seconds=10)
    start_request(policy)
    clock.advance_time(1)
    cluster.respond = lambda _: Overloaded()
    response = start_request(policy)
    clock.advance_time(100)
    cluster.attempts[0].future.set_result(EMPTY_RESPONSE)
    clock.advance_time(10 - MAX_RETRY_DELAY)
    assert not response.done()
    clock.advance_time(2 * MAX_RETRY_DELAY)
    assert isinstance(response.exception(0), Overloaded)


def test_budget_ignores_later_request_in_flight(cluster, clock):
    policy = create_policy(cluster, retry_seconds=10)
    response = start_request(policy)
    clock.advance_time(1)
    start_request(policy)
    cluster.respond = lambda _: Overloaded()
    cluster.attempts[0].future.set_exception(Overloaded())
    clock.advance_time(10 + MAX_RETRY_DELAY)
    assert isinstance(response.exception(0), Overloaded)


def test_each_attempt_has_full_default_timeout(cluster, clock):
    cluster.respond = lambda _: Unavailable()
    start_request(create_policy(cluster))
    clock.advance_time(0.1)
    assert [attempt.timeout for attempt in cluster.attempts] == [ATTEMPT_TIMEOUT] * 2


def test_timeout_spans_all_attempts_even_on_waitlist(cluster, clock):
    cluster.respond = lambda _: create_waitlist_error(1)
    response = start_request(create_policy(cluster, timeout=5))
    clock.advance_time(5)
    assert isinstance(response.exception(0), Overloaded)
    send_times = list_send_times(cluster)
    assert send_times[-1] > 5 - MAX_RETRY_DELAY
    expected = [5 - send_time for send_time in send_times]
    assert [attempt.timeout for attempt in cluster.attempts] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("position_step", "retry_seconds", "is_retrying"),
    [(-1, 4, True), (0, 4, False), (1, 4, False), (0, None, True)],
    ids=["advancing", "stalled", "receding", "stalled with default budget"],
)
def test_waitlist_progress_resets_budget(cluster, clock, position_step, retry_seconds, is_retrying):
    positions = itertools.count(1000, position_step)
    cluster.respond = lambda _: create_waitlist_error(next(positions))
    response = start_request(create_policy(cluster, retry_seconds=retry_seconds))
    clock.advance_time(100)
    assert response.done() != is_retrying


def test_positions_on_different_replicas_are_not_progress(cluster, clock):
    cluster.respond = lambda attempt: create_waitlist_error({"a": 1, "b": 9}[attempt.address])
    response = start_request(create_policy(cluster, ["a", "b"], retry_seconds=20))
    clock.advance_time(20 + MAX_RETRY_DELAY)
    assert isinstance(response.exception(0), Overloaded)


def test_waitlisted_request_keeps_ticket_and_retries_eight_times_per_budget(cluster, clock):
    cluster.respond = lambda _: create_waitlist_error(1)
    start_request(create_policy(cluster, retry_seconds=0.4))
    clock.advance_time(100)
    assert max(np.diff(list_send_times(cluster))) == pytest.approx(0.4 / 8)
    first, *retries = cluster.attempts
    assert protocol.TICKET_PARAMETER not in first.parameters
    assert len({attempt.parameters[protocol.TICKET_PARAMETER] for attempt in retries}) == 1


def test_cancellation_cancels_attempt_and_releases_replica(cluster):
    policy = create_policy(cluster, ["a", "b"])
    response = start_request(policy, character_count=100)
    start_request(policy, character_count=10)
    assert response.cancel()
    start_request(policy)
    cancelled, in_flight, last = cluster.attempts
    assert (cancelled.future.cancelled(), in_flight.future.cancelled()) == (True, False)
    assert last.address == cancelled.address


def test_cancellation_during_backoff_stops_retries(cluster, clock):
    cluster.respond = lambda _: Unavailable()
    assert start_request(create_policy(cluster)).cancel()
    clock.advance_time(100)
    assert len(cluster.attempts) == 1


def test_retry_reaches_replica_found_by_re_resolution(cluster, clock):
    cluster.respond = lambda attempt: EMPTY_RESPONSE if attempt.address == "b" else Unavailable()
    response = start_request(create_policy(cluster))
    cluster.dns_records = ["b"]
    clock.advance_time(5 + 2 * MAX_RETRY_DELAY)
    assert response.result(0) == []


def test_close_during_backoff_fails_request(cluster, clock):
    cluster.respond = lambda _: Unavailable()
    balancer = cluster.create_balancer(["a"])
    response = start_request(RetryPolicy(balancer, None, None, clock=clock))
    balancer.close()
    clock.advance_time(MAX_RETRY_DELAY)
    with pytest.raises(LatechunkError, match="Client is closed"):
        response.result(0)


@pytest.mark.parametrize(
    ("options", "attempt_count"), [({}, 4), ({"retry_seconds": 150}, 2), ({"timeout": 50}, 1)]
)
def test_rate_limited_request_waits_for_retry_after(cluster, clock, options, attempt_count):
    error = RateLimited("", retry_after_seconds=100)
    cluster.respond = lambda _: error if len(cluster.attempts) <= 3 else EMPTY_RESPONSE
    response = start_request(create_policy(cluster, **options))
    clock.advance_time(1000)
    assert response.exception(0) is (error if options else None)
    np.testing.assert_allclose(list_send_times(cluster), 100.075 * np.arange(attempt_count))
