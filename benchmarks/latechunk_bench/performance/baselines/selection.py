"""Select the implementations that a benchmark run compares."""

from importlib.util import find_spec

from latechunk_bench.performance.baselines.process import WorkerProcess
from latechunk_bench.performance.config import BASELINE_NAMES, BenchmarkConfig
from latechunk_bench.performance.machine import find_server_pids
from latechunk_bench.performance.results import FP32_REFERENCE, LATECHUNK_GRPC, LATECHUNK_LOCAL
from latechunk_bench.performance.target import BenchmarkTarget
from latechunk_export.checkpoint import Checkpoint


def create_workers(
    config: BenchmarkConfig, target: BenchmarkTarget, temp_directory: str
) -> list[WorkerProcess]:
    """Return unstarted workers for latechunk and for the baselines that `config` selects."""
    worker_config: dict[str, object] = {
        "bundle": str(config.bundle),
        "server": target.address,
        "server_model": target.model_name,
        "devices": target.devices,
        "threads": config.threads,
        "token_budget": config.token_budget,
        "temp_directory": temp_directory,
    }
    workers = [] if config.server else [WorkerProcess(LATECHUNK_LOCAL, worker_config)]
    if target.address:
        workers.append(
            WorkerProcess(
                LATECHUNK_GRPC, worker_config, measured_pids=find_server_pids(target.address)
            )
        )
    if config.peers is None or not target.bundle:
        return workers

    checkpoint = Checkpoint.from_manifest(target.bundle.manifest, config.checkpoint)
    checkpoint.weights  # noqa: B018 - download now, outside the baselines' load times
    manifest = target.bundle.manifest
    worker_config |= {
        "checkpoint": str(checkpoint.directory),
        "adapter": manifest.adapter,
        "layer_repeats": manifest.layer_repeats,
        "window": target.info.long_window,
    }
    if manifest.target == "cpu":
        baseline_names = [
            FP32_REFERENCE,
            *(config.peers or _get_cpu_baselines(checkpoint, bool(config.optimum_python))),
        ]
    else:  # the 9B in fp32 would not fit in GPU memory with the others, so it is opt-in
        has_vllm = config.vllm_python or find_spec("vllm")
        baseline_names = [*config.peers] or [
            "transformers-bf16",
            *(["vllm-bf16"] if has_vllm else []),
        ]
    interpreters = {"optimum": config.optimum_python, "vllm": config.vllm_python}
    for name in dict.fromkeys(baseline_names):
        library = name.partition("-")[0]
        # vLLM's engine is a subprocess, and only its log has the cause of a failure.
        show_log = library == "vllm"
        workers.append(
            WorkerProcess(name, worker_config, interpreters.get(library), show_log=show_log)
        )
    return workers


def _get_cpu_baselines(checkpoint: Checkpoint, has_optimum: bool) -> list[str]:
    """Return the CPU defaults. Only transformers' classes can load a remote-code layout."""
    if "text_config" in checkpoint.config or checkpoint.adapter:
        return [name for name in BASELINE_NAMES if name.startswith(("transformers", "torch"))]
    return [
        name
        for name in BASELINE_NAMES
        if "vllm" not in name and (has_optimum or "optimum" not in name)
    ]
