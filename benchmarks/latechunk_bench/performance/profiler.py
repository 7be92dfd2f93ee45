"""Profile a forward pass: by coarse operator on ONNX Runtime, and by kernel on PyTorch."""

import json
import tempfile
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from latechunk.bundle.loader import Bundle
from latechunk.bundle.manifest import GRAPH_FILE
from latechunk.core.batch import PackedBatch, TokenSequence, add_token_offsets, pack_sequences
from latechunk.engines import Engine, load_engines
from latechunk.engines.base import get_default_token_budget
from latechunk.engines.onnx_runtime import create_cpu_session, create_cuda_session
from latechunk.scheduler.queue import get_batch_size

_MATMUL_OP_TYPES = ("MatMulIntegerToFloat", "MatMulNBits", "Gemm")
_MAX_ENTRIES = 25


class Profiler:
    def __init__(self, bundle: Bundle, device: str, threads: int) -> None:
        self._graph_path, self._device, self._threads = (
            bundle.directory / GRAPH_FILE,
            device,
            threads,
        )
        uses_torch = bundle.manifest.target == "cuda-w8a8"
        self._engine = load_engines(bundle, device, threads)[0] if uses_torch else None

    def measure_time_fractions(self, sequences: Sequence[TokenSequence]) -> dict[str, float]:
        """Return each kernel's fraction of the first batch of `sequences`, in descending order."""
        batch_size = get_batch_size(
            (len(sequence.ids) for sequence in sequences), get_default_token_budget(self._device)
        )
        inputs = pack_sequences(sequences[:batch_size])
        times = (
            measure_kernel_times(self._engine, inputs)
            if self._engine
            else self._measure_operator_times(inputs)
        )
        fractions = {
            name: duration / times.total() for name, duration in times.most_common(_MAX_ENTRIES)
        }
        return fractions | (
            {"others": 1 - sum(fractions.values())} if len(times) > _MAX_ENTRIES else {}
        )

    def _measure_operator_times(self, inputs: PackedBatch) -> Counter[str]:
        with tempfile.TemporaryDirectory() as directory:
            if self._device == "cpu":
                session = create_cpu_session(
                    self._graph_path, self._threads, Path(directory, "profile")
                )
            else:
                session = create_cuda_session(
                    self._graph_path, self._device, Path(directory, "profile")
                )
                inputs = add_token_offsets(inputs)
            session.run(None, inputs)
            events = json.loads(Path(session.end_profiling()).read_bytes())
        # On a GPU, a node's duration covers only its kernel launches.
        if self._device != "cpu":
            kernels = (event for event in events if event["cat"] == "Kernel")
            return sum(
                (Counter({event["name"][:100]: event["dur"]}) for event in kernels), Counter()
            )
        times: Counter[str] = Counter()
        for event in events:
            # A Loop's duration includes its body's nodes, which have their own events.
            if event["cat"] == "Node" and (op_type := event["args"]["op_name"]) != "Loop":
                operator = event["name"].split("/")[1]
                if operator in ("linear", "mlp"):
                    operator += (
                        ": products"
                        if op_type in _MATMUL_OP_TYPES
                        else ": norms, gates, quantising"
                    )
                times["head" if operator.startswith("Identity") else operator] += event["dur"]
        return times


def measure_kernel_times(engine: Engine, inputs: PackedBatch) -> Counter[str]:
    """Return the microseconds that each kernel of a PyTorch engine takes for `inputs`."""
    from torch.profiler import profile

    with profile() as profiler:
        engine.run(inputs)
    times: Counter[str] = Counter()
    for event in profiler.key_averages():
        if engine.device == "cpu":
            times[event.key] += event.self_cpu_time_total
        elif event.device_type.name == "CUDA":
            times[event.key[:100]] += event.self_device_time_total
    return times
