"""The suite's stages, the most valuable first."""

import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

from latechunk.server.launcher.private_triton import is_private_triton_installed
from latechunk.server.launcher.triton_binary import find_system_triton
from latechunk_bench.gpu_suite.models import STAND_INS, get_bundle_path
from latechunk_bench.gpu_suite.stages import StageRunner

TIMEOUT_SECONDS = 530
VLLM_TIMEOUT_SECONDS = 900

_TESTS = Path("tests/gpu")
_TARGET = "cuda-w8a8"


@dataclass(frozen=True)
class SuiteConfig:
    device: str
    models: tuple[str, ...]
    """Names in `STAND_INS`. The first one goes through every stage."""
    bench_workloads: tuple[str, ...]
    repeats: int
    test_filter: str
    """As pytest's `-k` takes it."""


FULL = SuiteConfig(
    "cuda:0",
    ("9b", "modernbert", "minilm"),
    ("query", "32x2048", "32768"),
    repeats=3,
    test_filter="",
)
REHEARSAL = SuiteConfig("cpu", ("tiny",), ("2x64",), repeats=1, test_filter="test_float_matches")


class Suite:
    def __init__(
        self,
        output_directory: Path,
        config: SuiteConfig,
        vllm_python: Path | None = None,
        timeout: float = TIMEOUT_SECONDS,
    ) -> None:
        self._output_directory, self._config, self._vllm_python = (
            output_directory,
            config,
            vllm_python,
        )
        self._stages = StageRunner(
            output_directory, timeout + VLLM_TIMEOUT_SECONDS * bool(vllm_python)
        )

    def run(self) -> bool:
        """Return whether every stage that is installed passed."""
        self._output_directory.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix="latechunk-") as directory:
            if _is_installed("torch"):
                self._run_w8a8_stages(Path(directory))
            if self._config.device != "cpu" and _is_installed("onnxruntime-gpu"):
                self._run_onnx_runtime_stages(Path(directory))
        return self._stages.all_passed

    def _run_w8a8_stages(self, directory: Path) -> None:
        stages, (main_model, *small_models) = self._stages, self._config.models
        with ThreadPoolExecutor() as pool:  # nothing is timed yet
            exports = [
                pool.submit(self._export_model, x, _TARGET, directory) for x in self._config.models
            ]
        bundle, *small_bundles = (export.result() for export in exports)
        if bundle:
            self._measure_model("speed", main_model, bundle)
            self._measure_model("start", main_model, bundle)  # now with a warm compile cache
        if stages.check_available("tests", _TESTS.is_dir() and find_spec("pytest")):
            options = f"--device={self._config.device}", "-k", self._config.test_filter
            workers = (
                ["-n=6", "--dist=loadgroup"]
                if find_spec("xdist") and self._config.device != "cpu"
                else []
            )
            stages.run_stage("tests", 300, "pytest", "-q", _TESTS, *options, *workers)
        for name, small_bundle in zip(small_models, small_bundles, strict=True):
            if small_bundle:
                self._measure_model("speed", name, small_bundle)
        if not bundle:
            return
        if stages.check_available("bench-vllm", self._vllm_python):
            peers = "--peers", "vllm-bf16", "vllm-fp8", f"--vllm-python={self._vllm_python}"
            self._run_bench("vllm", bundle, *peers, timeout=VLLM_TIMEOUT_SECONDS)
        if stages.check_available(
            "bench-triton", find_system_triton() or is_private_triton_installed()
        ):
            self._run_bench("triton", bundle, "--triton")
        if stages.check_available("bench-transformers", find_spec("transformers")):
            self._run_bench("transformers", bundle, "--peers", "transformers-bf16")

    def _run_onnx_runtime_stages(self, directory: Path) -> None:
        if bundle := self._export_model(self._config.models[0], "cuda", directory):
            self._run_bench("cuda", bundle, "--profile")

    def _export_model(self, name: str, target: str, directory: Path) -> Path | None:
        command = f"{__package__}.models", name, target, directory
        passed = self._stages.run_stage(f"export-{name}-{target}", 240, *command)
        return get_bundle_path(directory, name, target) if passed else None

    def _measure_model(self, mode: str, name: str, bundle: Path) -> None:
        output_path = self._output_directory / f"{mode}-{name}.json"
        command = f"{__package__}.measure", mode, bundle, self._config.device, output_path
        self._stages.run_stage(
            f"{mode}-{name}", 300, *command, *STAND_INS[name].workloads, echo=True
        )

    def _run_bench(self, name: str, bundle: Path, *options: str, timeout: float = 240) -> None:
        config = self._config
        self._stages.run_stage(
            f"bench-{name}",
            timeout,
            *(
                "latechunk",
                "bench",
                bundle,
                f"--devices={config.device}",
                "--concurrency",
                *options,
            ),
            *("--workloads", *config.bench_workloads, f"--repeats={config.repeats}"),
            f"--json={self._output_directory / f'bench-{name}.json'}",
        )


def _is_installed(package: str) -> bool:
    return any(True for _ in metadata.distributions(name=package))
