"""Generate concurrent load in a closed loop, or in an open loop at a fixed arrival rate."""

import itertools
import math
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from latechunk.errors import LatechunkError, Overloaded
from latechunk_bench.performance.results import LoadPoint, compute_percentiles

SendRequest = Callable[[int], int]
"""Sends the request with the given index, and returns its token count."""

MAX_IN_FLIGHT = 1024


class _RequestResult(NamedTuple):
    token_count: int | None
    """None for a request that failed."""
    latency: float
    is_rejected: bool


def run_closed_loop(
    workload_name: str, send_request: SendRequest, client_count: int, seconds: float
) -> LoadPoint:
    """Run `client_count` clients for `seconds`. Each calls `send_request` back to back."""
    indices, start_time = itertools.count(), time.perf_counter()

    def run_client(_: int) -> list[_RequestResult]:
        results: list[_RequestResult] = []
        while (now := time.perf_counter()) < start_time + seconds or not results:
            results.append(_time_request(send_request, next(indices), now))
        return results

    with ThreadPoolExecutor(client_count) as pool:
        results = list(itertools.chain.from_iterable(pool.map(run_client, range(client_count))))
    return _summarize_results(
        workload_name, client_count, None, results, time.perf_counter() - start_time
    )


def run_open_loop(
    workload_name: str, send_request: SendRequest, rate: float, seconds: float
) -> LoadPoint:
    """Call `send_request` at `rate` requests per second for `seconds`.

    Latency counts from each request's scheduled time, which avoids coordinated omission.
    """
    request_count, start_time = math.ceil(rate * seconds), time.perf_counter()
    with ThreadPoolExecutor(MAX_IN_FLIGHT) as pool:
        futures = []
        for index in range(request_count):
            scheduled_time = start_time + index / rate
            time.sleep(max(scheduled_time - time.perf_counter(), 0))
            futures.append(pool.submit(_time_request, send_request, index, scheduled_time))
    elapsed = max(time.perf_counter() - start_time, request_count / rate)
    return _summarize_results(
        workload_name, None, rate, [future.result() for future in futures], elapsed
    )


def find_max_rate(points: Sequence[LoadPoint], max_p99: float) -> float | None:
    """Return the highest open-loop rate in `points` that is sustained within `max_p99` seconds.

    Every lower rate must be sustained too.
    """
    max_rate = None
    for point in sorted((p for p in points if p.rate), key=lambda p: p.rate or 0):
        is_sustained = point.requests_per_second >= 0.9 * (point.rate or 0)
        if (
            point.error_count
            or point.rejected_count
            or not is_sustained
            or point.latency["p99"] > max_p99
        ):
            break
        max_rate = point.rate
    return max_rate


def _time_request(send_request: SendRequest, index: int, scheduled_time: float) -> _RequestResult:
    token_count, is_rejected = None, False
    try:
        token_count = send_request(index)
    except LatechunkError as error:
        is_rejected = isinstance(error, Overloaded)
    return _RequestResult(token_count, time.perf_counter() - scheduled_time, is_rejected)


def _summarize_results(
    workload_name: str,
    client_count: int | None,
    rate: float | None,
    results: list[_RequestResult],
    elapsed: float,
) -> LoadPoint:
    succeeded = [result for result in results if result.token_count is not None]
    rejection_latencies = [result.latency for result in results if result.is_rejected]
    return LoadPoint(
        workload_name,
        client_count,
        rate,
        request_count=len(results),
        error_count=len(results) - len(succeeded) - len(rejection_latencies),
        requests_per_second=len(succeeded) / elapsed,
        tokens_per_second=sum(result.token_count or 0 for result in succeeded) / elapsed,
        latency=compute_percentiles([result.latency for result in succeeded]),
        rejected_count=len(rejection_latencies),
        rejection_latency=compute_percentiles(rejection_latencies),
    )
