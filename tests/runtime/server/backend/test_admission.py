"""`AdmissionController` and `Waitlist`, with a fake clock and a fake scheduler."""

from types import SimpleNamespace

import pytest

from latechunk import protocol
from latechunk.errors import Overloaded
from latechunk.server.backend.admission import AdmissionController
from latechunk.server.backend.waitlist import Waitlist

OPS_PER_TOKEN = 2
TOKENS_PER_SECOND = 128  # per engine; a power of two keeps the limits exact


class FakeClock:
    def __init__(self):
        self.seconds = 0.0

    def __call__(self):
        return self.seconds


class FakeScheduler:
    """Has a constant throughput, and the queue depths that a test sets in `queued_seconds`."""

    def __init__(self):
        self.engines = [object()]
        self.queued_seconds = {"documents": 0, "queries": 0}

    def estimate_seconds(self, task, estimated_ops):
        return estimated_ops / OPS_PER_TOKEN / TOKENS_PER_SECOND

    def count_queued_tokens(self, task):
        return self.queued_seconds[task] * TOKENS_PER_SECOND

    def estimate_queue_seconds(self, task):
        return self.queued_seconds[task]

    def estimate_drain_seconds(self):
        return sum(self.queued_seconds.values())


@pytest.fixture
def clock():
    return FakeClock()


@pytest.fixture
def scheduler():
    return FakeScheduler()


@pytest.fixture
def embedder(scheduler):
    cost_model = SimpleNamespace(estimate_ops=lambda token_count: OPS_PER_TOKEN * token_count)
    return SimpleNamespace(
        scheduler=scheduler,
        manifest=SimpleNamespace(cost_model=cost_model),
        info=SimpleNamespace(long_window=2 * TOKENS_PER_SECOND),
        batch_tokens=512,
    )


@pytest.fixture
def admission(embedder, clock):
    """Its limits are 24 seconds of documents and 2 seconds of queries."""
    return AdmissionController(embedder, 24, clock)


@pytest.fixture
def waitlist(clock):
    """Holds tickets 1, 2 and 3, of 100 tokens each, which arrived out of order."""
    waitlist = Waitlist(clock)
    assert not any(waitlist.admit(ticket, 100, free_tokens=0) for ticket in (2, 3, 1))
    return waitlist


def reserve_seconds(admission, seconds, ticket=None, task="documents"):
    """Reserve a request whose estimate is `seconds` on one engine."""
    return admission.reserve(task, 4 * (seconds * TOKENS_PER_SECOND - 8), ticket)


def get_rejection_position(admission, seconds, ticket):
    with pytest.raises(Overloaded) as error:
        reserve_seconds(admission, seconds, ticket)
    return protocol.parse_waitlist_position(str(error.value))


@pytest.mark.parametrize(
    ("queue_seconds", "task", "limit"),
    [(24, "documents", 24), (24, "queries", 2), (None, "documents", 60), (None, "queries", 5)],
)
def test_admission_rejects_at_queue_limit(embedder, scheduler, queue_seconds, task, limit):
    admission = AdmissionController(embedder, queue_seconds)
    scheduler.queued_seconds[task] = limit - 0.01
    admission.release(task, admission.reserve(task, 1))
    scheduler.queued_seconds[task] = limit
    message = rf"^overloaded: {limit}\.0 seconds of {task} are queued, and the limit is {limit}\."
    with pytest.raises(Overloaded, match=message):
        admission.reserve(task, 1)


def test_admission_accepts_request_larger_than_queue_limit(admission):
    assert reserve_seconds(admission, 1000) == 1000 * TOKENS_PER_SECOND


def test_reservation_occupies_queue_until_released(admission, scheduler):
    scheduler.queued_seconds["documents"] = 4
    token_count = reserve_seconds(admission, 20)
    assert get_rejection_position(admission, 1, ticket=None) is None
    assert admission.estimate_queue_seconds("documents") == 24  # the rejection reserved nothing
    assert admission.count_queued_tokens("documents") == 24 * TOKENS_PER_SECOND
    admission.release("documents", token_count)
    assert admission.estimate_queue_seconds("documents") == 4
    assert reserve_seconds(admission, 1) == TOKENS_PER_SECOND


def test_empty_requests_fill_queue(admission):
    for _ in range(2 * TOKENS_PER_SECOND // 8):
        admission.reserve("queries", 0)
    with pytest.raises(Overloaded):
        admission.reserve("queries", 0)


def test_full_document_queue_does_not_block_queries(admission, scheduler):
    scheduler.queued_seconds["documents"] = 24
    assert get_rejection_position(admission, 100, ticket=1) == 1
    assert reserve_seconds(admission, 1, ticket=2, task="queries") == TOKENS_PER_SECOND


def test_reservation_is_divided_among_engines(admission, scheduler):
    scheduler.engines *= 4
    reserve_seconds(admission, 20)
    assert admission.estimate_queue_seconds("documents") == 5


def test_admission_reserves_free_capacity_for_older_ticket(admission, scheduler):
    scheduler.queued_seconds["documents"] = 24
    assert [get_rejection_position(admission, 10, ticket) for ticket in (2, 1, 2)] == [1, 1, 2]
    scheduler.queued_seconds["documents"] = 14  # ticket 1 needs all of the free 10 seconds
    assert get_rejection_position(admission, 10, ticket=2) == 2
    scheduler.queued_seconds["documents"] = 13
    assert reserve_seconds(admission, 10, ticket=2) == 10 * TOKENS_PER_SECOND


def test_admission_frees_capacity_of_expired_ticket(admission, scheduler, clock):
    scheduler.queued_seconds["documents"] = 24
    assert get_rejection_position(admission, 100, ticket=1) == 1
    scheduler.queued_seconds["documents"], clock.seconds = 0, 4.9
    assert get_rejection_position(admission, 1, ticket=2) == 2
    clock.seconds = 5
    assert reserve_seconds(admission, 1, ticket=2) == TOKENS_PER_SECOND


def test_capacity_includes_queued_and_reserved_tokens(admission, scheduler):
    scheduler.queued_seconds["documents"] = 3
    reserve_seconds(admission, 10)
    reserve_seconds(admission, 1, task="queries")
    assert admission.get_capacity() == protocol.Capacity(
        batch_tokens=512,
        token_seconds=1 / TOKENS_PER_SECOND,
        wait_seconds={"documents": 26, "queries": 4},  # each limit plus one long window
        drain_seconds=14,
    )


def test_waitlist_reserves_capacity_for_older_tickets(waitlist):
    assert [waitlist.get_position(ticket) for ticket in (1, 2, 3)] == [1, 2, 3]
    assert [waitlist.admit(ticket, 100, 150) for ticket in (3, 2, 1)] == [False, True, True]
    assert waitlist.get_position(3) == 1


def test_request_without_ticket_cannot_starve_waitlist(waitlist):
    assert not waitlist.admit(None, 100, free_tokens=0)
    assert not waitlist.admit(1, 100, free_tokens=0)
    assert waitlist.admit(None, 100, free_tokens=1)
    assert [waitlist.admit(ticket, 100, 0) for ticket in (2, 1, 2)] == [False, True, False]


def test_waitlist_entry_expires_unless_retried(waitlist, clock):
    clock.seconds = 4
    assert not waitlist.admit(2, 100, free_tokens=0)
    clock.seconds = 6
    assert not waitlist.admit(4, 100, free_tokens=1)
    assert waitlist.get_position(4) == 2
    clock.seconds = 10
    assert waitlist.admit(4, 100, free_tokens=1)


def test_full_waitlist_evicts_newest_ticket(waitlist):
    for ticket in [*range(4, 1025), 0]:
        assert not waitlist.admit(ticket, 1, free_tokens=0)
    assert waitlist.get_position(1) == 2
    assert waitlist.get_position(1024) == waitlist.get_position(1025) == 1025
