"""Retry a request until a replica responds. Embedding is idempotent, so retries are safe."""

import logging
import math
import random
import time
import weakref
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial

from latechunk import protocol
from latechunk.client.clock import SYSTEM_CLOCK, Clock
from latechunk.client.connection import TritonRequest
from latechunk.client.load_balancer import LoadBalancer, Replica
from latechunk.core.context import RequestContext
from latechunk.core.requests import EmbedResponse
from latechunk.errors import DeadlineExceeded, LatechunkError, Overloaded, RateLimited, Unavailable
from latechunk.utils.futures import complete_future, fail_future
from latechunk.utils.logs import log_event

_DEFAULT_RETRY_SECONDS = 60
_RATE_LIMIT_MARGIN_SECONDS = 0.05
_MIN_WAITLIST_ATTEMPTS = 8  # within `retry_seconds`: later requests wait for this one's retry

_logger = logging.getLogger(__name__)
_logger.addHandler(logging.NullHandler())  # silent unless the application configures logging


@dataclass(eq=False)
class RetryState:
    """One request, and its state across attempts."""

    message: TritonRequest
    character_count: int
    attempt_timeout: float
    """In seconds. It applies if the policy has no overall timeout."""
    context: RequestContext | None = None
    """Receives the usage record, which `message` must then request."""
    response: Future[EmbedResponse] = field(default_factory=Future)
    start_time: float = 0
    failing_since: float | None = None
    attempt: Future[protocol.Tensors] | None = None
    attempt_count: int = 0
    failed_replica: Replica | None = None
    """The replica of the previous attempt, unless it only applied backpressure."""
    waitlist_positions: dict[Replica, int] = field(default_factory=dict)


class RetryPolicy:
    """Retries requests that fail with `Unavailable`, with failover and jittered backoff.

    Args:
        load_balancer: Selects the replica for each attempt.
        timeout: The limit in seconds for a request, including its retries.
        retry_seconds: The retry budget: how long to retry without progress.
        clock: Measures both limits, and schedules retries.
    """

    def __init__(
        self,
        load_balancer: LoadBalancer,
        timeout: float | None,
        retry_seconds: float | None,
        *,
        clock: Clock = SYSTEM_CLOCK,
    ) -> None:
        self._load_balancer, self._timeout, self._clock = load_balancer, timeout, clock
        self._retry_seconds = _DEFAULT_RETRY_SECONDS if retry_seconds is None else retry_seconds
        self._has_explicit_budget = retry_seconds is not None
        self._send_times: dict[RetryState, float] = {}  # of in-flight attempts

    def start_request(self, request: RetryState) -> Future[EmbedResponse]:
        """Send `request`, and return its future. Cancelling the future also stops retries."""
        request.start_time = self._clock.get_time()
        response = request.response
        response.add_done_callback(partial(_cancel_attempt, weakref.ref(request)))
        self._start_attempt(request)
        return response

    def _start_attempt(self, request: RetryState) -> None:
        if request.response.done():
            return
        try:
            replica = self._load_balancer.acquire_replica(request.character_count)
            timeout = (
                self._get_remaining_timeout(request) if self._timeout else request.attempt_timeout
            )
            request.attempt = replica.connection.send_request(request.message, timeout)
        except Exception as error:
            fail_future(request.response, error)
            return
        self._send_times[request] = self._clock.get_time()
        request.attempt_count += 1
        if request.context:  # assumed until an error shows otherwise, in case of a cancellation
            request.context.reached_engine = True
        if request.failed_replica and request.failed_replica is not replica:
            _log_failover(request, request.failed_replica, replica)
        request.attempt.add_done_callback(partial(self._handle_attempt, request, replica))
        if request.response.cancelled():
            request.attempt.cancel()

    def _handle_attempt(
        self, request: RetryState, replica: Replica, attempt: Future[protocol.Tensors]
    ) -> None:
        del self._send_times[request]
        error = None if attempt.cancelled() else attempt.exception()
        # A rate limit applies to one key, and says nothing about the replica.
        has_failed = isinstance(error, Unavailable) and not isinstance(error, RateLimited)
        self._load_balancer.release_replica(replica, request.character_count, failed=has_failed)
        if request.context and isinstance(error, LatechunkError):
            request.context.reached_engine = bool(error.request_id) or isinstance(
                error, DeadlineExceeded
            )
        if not isinstance(error, Unavailable):
            complete_future(
                request.response,
                lambda: protocol.decode_response(attempt.result(), request.context),
            )
            return
        delay = self._compute_retry_delay(request, replica, error)
        if delay is None or self._get_remaining_timeout(request) <= delay:
            fail_future(request.response, error)
            return
        request.failed_replica = None if isinstance(error, Overloaded | RateLimited) else replica
        _log_retry(request, replica, error, delay)
        self._clock.call_later(delay, partial(self._start_attempt, request))

    def _compute_retry_delay(
        self, request: RetryState, replica: Replica, error: Unavailable
    ) -> float | None:
        """Return the seconds until the next attempt, or None if the retry budget is exhausted."""
        # Jitter keeps requests that fail together from retrying together.
        jitter = random.uniform(1, 1.5)
        if isinstance(error, RateLimited):
            if not self._has_explicit_budget:
                request.failing_since = None
            elif self._update_retry_budget(request) <= error.retry_after_seconds:
                return None
            return error.retry_after_seconds + _RATE_LIMIT_MARGIN_SECONDS * jitter
        delay = self._load_balancer.get_remaining_backoff() * jitter
        request.message.parameters.setdefault(protocol.TICKET_PARAMETER, time.time_ns())
        if position := protocol.parse_waitlist_position(str(error)):
            delay = min(delay, self._retry_seconds / _MIN_WAITLIST_ATTEMPTS)
            self._record_waitlist_position(request, replica, position)
        return delay if self._update_retry_budget(request) > 0 else None

    def _record_waitlist_position(
        self, request: RetryState, replica: Replica, position: int
    ) -> None:
        """Reset the retry budget when the request advances, or by default while it is listed."""
        has_advanced = position < request.waitlist_positions.get(replica, position)
        request.waitlist_positions[replica] = position
        if has_advanced or not self._has_explicit_budget:
            request.failing_since = None

    def _get_remaining_timeout(self, request: RetryState) -> float:
        return request.start_time + (self._timeout or math.inf) - self._clock.get_time()

    def _update_retry_budget(self, request: RetryState) -> float:
        """Return the budget in seconds, resetting it while an earlier request is in flight."""
        now, send_times = self._clock.get_time(), self._send_times.copy().values()
        if request.failing_since is None or min(send_times, default=now) < request.start_time:
            request.failing_since = now
        return request.failing_since + self._retry_seconds - now


def _log_retry(request: RetryState, replica: Replica, error: Unavailable, delay: float) -> None:
    log_event(
        _logger,
        logging.INFO,
        "retry",
        request_id=request.message.request_id,
        model=request.message.model,
        replica=replica.connection.address,
        error=type(error).__name__,
        attempt=request.attempt_count,
        delay_seconds=round(delay, 3),
    )


def _log_failover(request: RetryState, failed_replica: Replica, replica: Replica) -> None:
    log_event(
        _logger,
        logging.WARNING,
        "failover",
        request_id=request.message.request_id,
        model=request.message.model,
        failed_replica=failed_replica.connection.address,
        replica=replica.connection.address,
    )


def _cancel_attempt(reference: "weakref.ref[RetryState]", _: object) -> None:
    """Cancel the current attempt. `reference` is weak, so that a completed request is freed."""
    if (request := reference()) and request.attempt:
        request.attempt.cancel()
