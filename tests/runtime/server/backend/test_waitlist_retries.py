"""The client's side of the waitlist: its ticket and its retry budget."""

from concurrent.futures import Future

import pytest

from latechunk import Unavailable, protocol
from latechunk.client.connection import TritonRequest
from latechunk.client.retry import RetryPolicy, RetryState


class OverloadedFakeReplica:
    """Acts as load balancer, replica and connection. Rejects once for each of `positions`."""

    address = "replica:8001"

    def __init__(self, positions):
        self.connection, self.positions, self.tickets = self, iter(positions), []

    def acquire_replica(self, byte_count):
        return self

    def release_replica(self, replica, byte_count, failed):
        pass

    def get_remaining_backoff(self):
        return 0.01

    def send_request(self, request, timeout):
        self.tickets.append(request.parameters.get(protocol.TICKET_PARAMETER))
        future = Future()
        if position := next(self.positions, None):
            future.set_exception(Unavailable(protocol.format_waitlist_position(position)))
        else:
            future.set_result(protocol.pack_response([]))
        return future


@pytest.mark.parametrize(
    ("positions", "retry_seconds", "succeeds"),
    [(range(30, 0, -1), 0.05, True), ([2] * 30, 0.05, False), ([2] * 30, None, True)],
)
def test_retry_budget_resets_on_waitlist(positions, retry_seconds, succeeds, monkeypatch):
    monkeypatch.setattr("latechunk.client.retry._DEFAULT_RETRY_SECONDS", 0.05)
    replica = OverloadedFakeReplica(positions)
    response = RetryPolicy(replica, None, retry_seconds).start_request(
        RetryState(TritonRequest("model", {}, {}), 1, 1)
    )
    assert (response.exception(timeout=30) is None) == succeeds
    first_ticket, *retry_tickets = replica.tickets
    assert first_ticket is None
    assert len(set(retry_tickets) - {None}) == 1
