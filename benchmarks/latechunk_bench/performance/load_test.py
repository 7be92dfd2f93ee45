"""Apply the same load levels to each implementation, interleaved."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

from latechunk.errors import LatechunkError
from latechunk.frontend.base import BaseEmbedder
from latechunk.utils.progress import track_progress
from latechunk_bench.performance.baselines.protocol import WorkloadSkipped
from latechunk_bench.performance.config import BenchmarkConfig
from latechunk_bench.performance.endpoint.client import EndpointClient
from latechunk_bench.performance.endpoint.input_check import validate_no_truncation
from latechunk_bench.performance.load_generator import SendRequest, run_closed_loop, run_open_loop
from latechunk_bench.performance.results import ENDPOINT, LATECHUNK_GRPC, LATECHUNK_LOCAL, LoadPoint
from latechunk_bench.performance.target import BenchmarkTarget
from latechunk_bench.performance.workloads import Workload

_SWEEP_CLIENT_COUNT = 8
_SWEEP_RATE_FRACTIONS = (0.3, 0.5, 0.7, 0.85, 1.0)  # of the maximum closed-loop rate


def run_load_test(
    config: BenchmarkConfig,
    workload: Workload,
    target: BenchmarkTarget | None,
    endpoint: EndpointClient | None,
    warn: Callable[[str], None],
) -> list[LoadPoint]:
    """Send one text of `workload` per request to `target` and `endpoint`, at each load level.

    An endpoint that cannot embed `workload` is omitted, and `warn` is called with the reason.
    """
    texts = workload.texts
    token_counts = target.count_workload_tokens(workload) if target else None

    def send_to_model(model: BaseEmbedder, counts: list[int], index: int) -> int:
        if workload.task == "queries":
            model.embed_queries([texts[index % len(texts)]])
        else:
            model.embed_documents([texts[index % len(texts)]], window=workload.window)
        return counts[index % len(texts)]

    def send_to_endpoint(client: EndpointClient, index: int) -> int:
        output = client.embed_texts([texts[index % len(texts)]])
        return token_counts[index % len(texts)] if token_counts else output.token_count

    senders: dict[str, SendRequest] = {}
    with ExitStack() as stack:
        if target and token_counts:
            name = LATECHUNK_GRPC if target.address else LATECHUNK_LOCAL
            model = stack.enter_context(target.open_model())
            senders[name] = partial(send_to_model, model, token_counts)
            senders[name](0)  # warmup
        if endpoint:
            try:
                validate_no_truncation(endpoint, texts)
                senders[ENDPOINT] = partial(send_to_endpoint, endpoint)
            except (WorkloadSkipped, LatechunkError) as error:
                warn(f"{ENDPOINT} on {workload.name}: no load test: {error}")
        return _run_load_levels(config, workload.name, senders)


def _run_load_levels(
    config: BenchmarkConfig, workload_name: str, senders: Mapping[str, SendRequest]
) -> list[LoadPoint]:
    """Run the closed and open loops of `config` through `senders`, keyed by implementation.

    With `p99` and no `rate`, each implementation's rates are fractions of its own maximum.
    """
    is_sweep = config.p99 and not config.rate
    client_counts = config.concurrency or ([_SWEEP_CLIENT_COUNT] if is_sweep else [])
    points = []
    closed_levels = [(name, count) for count in client_counts for name in senders]
    for name, count in track_progress(closed_levels, "Closed loop", unit="level", leave=False):
        point = run_closed_loop(workload_name, senders[name], count, config.seconds)
        points.append(replace(point, implementation=name))

    open_levels = [(name, rate) for rate in config.rate for name in senders]
    if is_sweep:
        max_rates = {
            name: max(point.requests_per_second for point in points if point.implementation == name)
            for name in senders
        }
        open_levels = [
            (name, max_rate * fraction)
            for fraction in _SWEEP_RATE_FRACTIONS
            for name, max_rate in max_rates.items()
            if max_rate
        ]
    for name, rate in track_progress(open_levels, "Open loop", unit="level", leave=False):
        point = run_open_loop(workload_name, senders[name], rate, config.seconds)
        points.append(replace(point, implementation=name))
    return points
