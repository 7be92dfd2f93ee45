"""The engine of the `cpu` and `cuda` targets."""

from contextlib import suppress
from pathlib import Path

import onnxruntime

from latechunk.bundle.loader import Bundle
from latechunk.bundle.manifest import GRAPH_FILE
from latechunk.core.batch import OUTPUT_NAMES, ModelOutput, PackedBatch, add_token_offsets
from latechunk.engines.base import Engine
from latechunk.errors import LatechunkError
from latechunk.utils.system import count_usable_cores

CUDA_OPTIONS = {
    "use_tf32": "0",  # TF32 rounds the inputs of fp32 matmuls to a 10-bit mantissa
    "enable_cudnn": "0",  # cuDNN attention builds a plan for every new sequence length
    "arena_extend_strategy": "kSameAsRequested",
}

_CUDA_PROVIDER = "CUDAExecutionProvider"


def create_cpu_session(
    graph_path: Path, threads: int | None = None, profile_prefix: Path | None = None
) -> onnxruntime.InferenceSession:
    """Load `graph_path` with `threads` threads. `profile_prefix` enables the profiler."""
    options = _create_session_options(threads or count_usable_cores(), profile_prefix)
    return onnxruntime.InferenceSession(graph_path, options, providers=["CPUExecutionProvider"])


def create_cuda_session(
    graph_path: Path, device: str, profile_prefix: Path | None = None
) -> onnxruntime.InferenceSession:
    """Load `graph_path` on `device`, with no CPU fallback. `profile_prefix` enables profiling."""
    advice = (
        "In the latechunk source directory, run: pip uninstall onnxruntime onnxruntime-gpu && "
        "pip install '.[cuda]'"
    )
    if _CUDA_PROVIDER not in onnxruntime.get_available_providers():
        raise LatechunkError(f"this onnxruntime has no CUDA provider. {advice}")
    onnxruntime.preload_dlls(cudnn=False)
    provider = _CUDA_PROVIDER, CUDA_OPTIONS | {"device_id": device.partition(":")[2]}
    options = _create_session_options(1, profile_prefix)
    options.add_session_config_entry("session.use_device_allocator_for_initializers", "1")
    # ONNX Runtime only logs a provider that fails to start. It then falls back to the CPU, which
    # raises NotImplemented if it has no kernel for a node.
    with suppress(onnxruntime.capi.onnxruntime_pybind11_state.NotImplemented):
        session = onnxruntime.InferenceSession(graph_path, options, [provider], enable_fallback=0)
        if _CUDA_PROVIDER in session.get_providers():
            return session
    raise LatechunkError(
        f"ONNX Runtime could not load the CUDA 13 libraries, or is older than 1.32. {advice}"
    )


def _create_session_options(
    threads: int, profile_prefix: Path | None
) -> onnxruntime.SessionOptions:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    # Export has already selected each kernel. The optimizer's fusions are slower than the nodes
    # they replace, and a memory pattern would be retained for every input shape.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.enable_mem_pattern = False
    options.add_session_config_entry("session.force_spinning_stop", "1")
    if profile_prefix:
        options.enable_profiling, options.profile_file_prefix = True, str(profile_prefix)
    options.log_severity_level = 3
    return options


class OnnxEngine(Engine):
    def __init__(self, bundle: Bundle, device: str, threads: int) -> None:
        super().__init__(bundle, device, threads)
        graph_path = bundle.directory / GRAPH_FILE
        self._session = (
            create_cpu_session(graph_path, threads)
            if device == "cpu"
            else create_cuda_session(graph_path, device)
        )
        self._run_options = onnxruntime.RunOptions()
        self._run_options.log_severity_level = 4  # errors are raised, so do not log them too

    def prepare(self, inputs: PackedBatch) -> PackedBatch:
        return inputs if self.device == "cpu" else add_token_offsets(inputs)

    def compute(self, prepared: PackedBatch) -> ModelOutput:
        return ModelOutput(*self._session.run(list(OUTPUT_NAMES), prepared, self._run_options))

    def abort(self) -> None:
        self._run_options.terminate = True
