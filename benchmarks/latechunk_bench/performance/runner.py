"""Run the measurements of `latechunk bench` in sequence."""

import tempfile
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from datetime import UTC, datetime

from latechunk.bundle.loader import Bundle
from latechunk.core.requests import CHARACTERS_PER_TOKEN
from latechunk.engines import resolve_devices
from latechunk.server.config import ServerConfig
from latechunk.server.launcher.launcher import Server
from latechunk.text.chunking import split_sentences
from latechunk.utils.serialization import to_stored
from latechunk_bench.performance import overheads, roofline
from latechunk_bench.performance.baselines.selection import create_workers
from latechunk_bench.performance.config import BenchmarkConfig
from latechunk_bench.performance.endpoint.client import EndpointClient
from latechunk_bench.performance.endpoint.connection import Connection
from latechunk_bench.performance.endpoint.worker import EndpointWorker
from latechunk_bench.performance.load_test import run_load_test
from latechunk_bench.performance.machine import find_server_pids, get_machine_info
from latechunk_bench.performance.profiler import Profiler
from latechunk_bench.performance.results import (
    ENDPOINT,
    LATECHUNK_GRPC,
    LATECHUNK_LOCAL,
    BenchmarkResults,
    RunInfo,
    WorkloadResult,
)
from latechunk_bench.performance.serving import ServingScenarios
from latechunk_bench.performance.sizing import compute_sizing_metrics
from latechunk_bench.performance.target import BenchmarkTarget, estimate_tokens
from latechunk_bench.performance.workload_timer import WorkloadTimer
from latechunk_bench.performance.workloads import (
    Workload,
    WorkloadGenerator,
    get_default_workload_names,
    read_workload,
)
from latechunk_bench.timing import Timer


def run_benchmark(config: BenchmarkConfig) -> BenchmarkResults:
    """Run the measurements that `config` selects. Start Triton first if `config.triton` is set."""
    with ExitStack() as stack:
        endpoint, address, startup_seconds = None, config.server, {}
        if config.url:
            connection = stack.enter_context(closing(Connection(config.url)))
            endpoint = EndpointClient(connection, config.url_model, config.url_batch_size)
            config = replace(config, url=endpoint.url)  # redacted, for the report
        bundle = Bundle(config.bundle) if config.bundle else None
        if bundle and config.triton:
            with Timer() as timer:
                devices = resolve_devices(bundle, config.devices)
                server_config = ServerConfig(devices, config.threads, config.token_budget)
                server = Server(bundle.directory, grpc_port=0, metrics_port=0, config=server_config)
                address = stack.enter_context(server).address
            startup_seconds[LATECHUNK_GRPC] = timer.seconds
        target = BenchmarkTarget(bundle, address, config) if bundle or address else None
        results = _BenchmarkRunner(config, target, endpoint).run()
    results.load_seconds |= startup_seconds
    return results


class _BenchmarkRunner:
    """Measures latechunk's `target`, an `endpoint`, or both."""

    def __init__(
        self,
        config: BenchmarkConfig,
        target: BenchmarkTarget | None,
        endpoint: EndpointClient | None,
    ) -> None:
        self._config, self._target, self._endpoint = config, target, endpoint
        devices = target.devices if target else []
        run = RunInfo(
            date=datetime.now(UTC).isoformat(timespec="seconds"),
            command=config.format_command(),
            settings=target.fetch_settings() if target else {},
            is_client_only=not (devices or config.peers is not None),
            max_p99_ms=config.p99,
            corpus_tokens=config.corpus_tokens,
            deadline_hours=config.hours,
        )
        if endpoint:
            run.settings[ENDPOINT] = endpoint.settings
        if target:
            model = to_stored(target.info)
            self._generator = WorkloadGenerator(target.count_tokens, target.info.long_window)
        elif endpoint:
            name = endpoint.settings["model"] or endpoint.url
            model = {"name": name, "fingerprint": name}
            self._generator = WorkloadGenerator(estimate_tokens, endpoint.window)
        self._results = BenchmarkResults(get_machine_info(config.threads, devices), model, run=run)

    def run(self) -> BenchmarkResults:
        config, results, window = self._config, self._results, self._generator.window
        names = config.workloads or ([] if config.text else get_default_workload_names(window))
        workloads = [self._create_workload(name) for name in names]
        if config.text:
            workloads.append(self._create_workload("files"))
        load_test_workload = self._create_workload(config.load_with)
        self._time_workloads(workloads)
        if config.concurrency or config.rate or config.p99:
            results.run.workloads[config.load_with] = load_test_workload.format_description()
            results.load_points = run_load_test(
                config,
                load_test_workload,
                self._target,
                self._endpoint,
                results.run.warnings.append,
            )
        results.metrics |= compute_sizing_metrics(results, config)
        if self._target:
            if config.serving:
                self._run_serving_scenarios(self._target, config.serving)
            self._run_diagnostics(self._target, workloads)
        elif self._endpoint and not self._endpoint.reports_tokens:
            results.run.warnings.append(
                f"the endpoint reports no token counts, so they are estimated at "
                f"{CHARACTERS_PER_TOKEN} characters per token"
            )
        return results

    def _create_workload(self, name: str) -> Workload:
        if name == "files" and self._config.text:
            return read_workload(self._config.text)
        return self._generator.create_workload(name)

    def _time_workloads(self, workloads: Sequence[Workload]) -> None:
        with ExitStack() as stack:
            directory = stack.enter_context(tempfile.TemporaryDirectory(prefix="latechunk-bench-"))
            workers = create_workers(self._config, self._target, directory) if self._target else []
            for worker in workers:
                stack.callback(worker.stop)
            endpoint_workers = [EndpointWorker(self._endpoint)] if self._endpoint else []
            timer = WorkloadTimer(
                [*workers, *endpoint_workers], self._config.repeats, self._config.patience
            )
            for workload in workloads:
                self._update_peak_rates()
                self._time_workload(timer, workload)
            self._update_peak_rates()
        self._set_rooflines(workloads)
        self._results.load_seconds = {
            worker.name: worker.load_seconds
            for worker in workers
            if worker.load_seconds and worker.name != LATECHUNK_GRPC
        }

    def _time_workload(self, timer: WorkloadTimer, workload: Workload) -> None:
        target, task, texts = self._target, workload.task, workload.texts
        chunk_count = (
            len(texts) if task == "queries" else sum(len(split_sentences(text)) for text in texts)
        )
        # latechunk's count applies to every implementation, so that tokens/s compares equal text.
        token_count = sum(target.count_workload_tokens(workload)) if target else 0
        requests = []
        for request_texts in workload.requests:
            sequences = [
                {"ids": sequence.ids.tolist(), "spans": sequence.spans.tolist()}
                for sequence in (target.tokenize_request(workload, request_texts) if target else [])
            ]
            requests.append(
                {
                    "task": task,
                    "texts": request_texts,
                    "window": workload.window,
                    "sequences": sequences,
                }
            )
        template = WorkloadResult(workload.name, "", token_count, chunk_count, len(texts))
        rows = timer.time_requests(template, requests)
        for row in rows:
            if row.implementation == ENDPOINT:  # it returns one vector per text
                row.chunk_count = len(texts)
        self._results.rows += rows
        self._results.run.workloads[workload.name] = workload.format_description()

    def _update_peak_rates(self) -> None:
        """Keep the maximum of all measurements: a slow one would understate the roofline."""
        if self._config.server or not self._target:  # the server may be on another host
            return
        devices = self._target.devices
        if devices[0] == "cpu":
            rates = roofline.measure_cpu_rates(self._config.threads)
        else:
            # Imported here, because torch takes seconds to import.
            from latechunk_bench.performance.gpu_rates import measure_gpu_rates

            rates = {
                name: rate * len(devices) for name, rate in measure_gpu_rates(devices[0]).items()
            }
        for name, rate in rates.items():
            self._results.rates[name] = max(rate, self._results.rates.get(name, 0))

    def _set_rooflines(self, workloads: Sequence[Workload]) -> None:
        target, rates = self._target, self._results.rates
        if not (target and target.bundle and rates):
            return
        for workload in workloads:
            requests = (target.tokenize_request(workload, texts) for texts in workload.requests)
            roofline_seconds = sum(
                roofline.compute_roofline_seconds(
                    target.bundle.manifest, [len(sequence.ids) for sequence in sequences], rates
                )
                for sequences in requests
            )
            for row in self._results.get_timed_rows(workload.name):
                if row.implementation != ENDPOINT:  # its model and hardware are unknown
                    row.roofline_seconds = roofline_seconds

    def _run_serving_scenarios(self, target: BenchmarkTarget, overload_seconds: float) -> None:
        results = self._results
        for workload in dict.fromkeys(row.workload for row in results.rows):
            rows = {row.implementation: row for row in results.get_timed_rows(workload)}
            if not (local_row := rows.get(LATECHUNK_LOCAL)):
                continue
            grpc_row = rows[LATECHUNK_GRPC]
            if workload == "query":
                overhead = grpc_row.latency["p50"] - local_row.latency["p50"]
                results.metrics["A lone query over gRPC, ms more than in process"] = 1000 * overhead
            else:
                key = f"Workload {workload} over gRPC, % of the throughput in process"
                results.metrics[key] = 100 * grpc_row.throughput / local_row.throughput
        with target.open_client() as client:
            scenarios = ServingScenarios(self._generator, client)
            scenarios.run_all(overload_seconds, find_server_pids(target.address or ""))
        results.load_points += scenarios.load_points
        results.metrics |= scenarios.metrics
        results.run.warnings += scenarios.warnings

    def _run_diagnostics(self, target: BenchmarkTarget, workloads: Sequence[Workload]) -> None:
        """Run the profiler, the overhead measurements and the soak test, each if selected."""
        config, results = self._config, self._results
        if not (target.bundle and target.tokenizer):
            return
        device = resolve_devices(target.bundle, config.devices)[0]
        profiler = Profiler(target.bundle, device, config.threads) if config.profile else None
        for workload in workloads:
            name = workload.name
            if profiler:
                sequences = target.tokenize_request(workload, workload.requests[0])
                results.profile[name] = profiler.measure_time_fractions(sequences)
            if config.overheads and workload.task == "documents":
                _, seconds = overheads.measure_processing(
                    workload.texts, target.tokenizer, target.info, workload.window
                )
                percent = 100 * seconds / results.get_timed_rows(name)[0].median_seconds
                results.metrics[f"Outside the graph, workload {name}, % of its time"] = percent
        if config.overheads:
            results.metrics |= overheads.measure_processing_by_size(
                self._generator, target.tokenizer, target.info
            )
            results.metrics |= overheads.measure_startup()
        if config.soak:
            with target.open_embedder() as model:
                results.metrics |= overheads.run_soak_test(model, self._generator, config.soak)
