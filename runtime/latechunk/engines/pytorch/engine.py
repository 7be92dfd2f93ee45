"""Loads a graph on a device, selects its kernels once, and runs batches on it."""

import os
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from latechunk.bundle.loader import Bundle
from latechunk.bundle.manifest import GRAPH_FILE
from latechunk.core.batch import ModelOutput, PackedBatch
from latechunk.engines.base import Engine
from latechunk.engines.pytorch.batch_metadata import BatchMetadata, StaticShape
from latechunk.engines.pytorch.cuda_graphs import STATIC_SHAPES, CudaGraphRunner, find_static_shape
from latechunk.engines.pytorch.graph_executor import GraphExecutor, OperatorRunner, run_reference
from latechunk.engines.pytorch.size_classes import (
    INTERPRETED,
    SIZE_CLASSES,
    SizeClass,
    classify_batch,
)
from latechunk.errors import LatechunkError


class TorchEngine(Engine):
    """An int8 bundle runs on kernels, on a GPU or in Triton's interpreter.

    All else runs on the operators' reference forms.
    """

    def __init__(self, bundle: Bundle, device: str, threads: int) -> None:
        super().__init__(bundle, device, threads)
        self._device = torch.device(device)
        on_gpu, is_int8 = self._device.type == "cuda", bundle.manifest.precision == "int8"
        if on_gpu and not torch.cuda.is_available():
            raise LatechunkError(
                f"torch {torch.__version__} cannot use this GPU: install a build of it for CUDA"
            )
        if not on_gpu:
            torch.set_num_threads(threads)
        interpreted = not on_gpu and os.environ.get("TRITON_INTERPRET") == "1"
        # The interpreter has no bfloat16 arithmetic.
        dtype = torch.bfloat16 if is_int8 and not interpreted else torch.float32
        self.plans: dict[SizeClass, OperatorRunner] = dict.fromkeys(SIZE_CLASSES, run_reference)
        self._static_shapes: list[StaticShape] = []
        self._graphs: CudaGraphRunner | None = None
        self._copy_stream = torch.cuda.Stream(self._device) if on_gpu else None  # type: ignore[no-untyped-call]
        with self._select_device(), torch.inference_mode():
            self.executor = GraphExecutor(bundle.directory / GRAPH_FILE, self._device, dtype)
            if is_int8 and (on_gpu or interpreted):
                self._load_kernels()

    def prepare(self, inputs: PackedBatch) -> BatchMetadata:
        """Also copy the batch to the device, on a stream that does not wait for a running one."""
        batch = BatchMetadata.from_inputs(inputs, find_static_shape(inputs, self._static_shapes))
        with torch.cuda.stream(self._copy_stream) if self._copy_stream else nullcontext():
            return batch.copy_to(self._device)

    def compute(self, prepared: BatchMetadata) -> ModelOutput:
        with self._select_device(), torch.inference_mode():
            batch = prepared.copy_to(self._device)  # another engine may have prepared it
            if self._graphs and batch.static_shape in self._static_shapes:
                hidden_states = self._graphs.encode(batch)
            else:
                hidden_states = self._encode(batch)
            return ModelOutput(*(x.cpu().numpy() for x in self.executor.pool(hidden_states, batch)))

    def abort(self) -> None:
        self.executor.aborted = True

    def capture_graphs(self) -> None:
        """Record `plans` as a CUDA graph for each static shape."""
        with self._select_device(), torch.inference_mode():
            self._graphs = CudaGraphRunner(self._encode, STATIC_SHAPES, self._device)
        self._static_shapes = STATIC_SHAPES

    def _encode(self, batch: BatchMetadata) -> Tensor:
        return self.executor.encode(batch, self.plans[classify_batch(batch)])

    def _load_kernels(self) -> None:
        from latechunk.engines.pytorch import kernel_selection  # it imports Triton

        selector = kernel_selection.KernelSelector(self.executor, self._device)
        if self._device.type == "cpu":
            self.plans = dict.fromkeys(SIZE_CLASSES, selector.select_kernels(INTERPRETED))
            return
        kernel_selection.require_compiler()
        plans = {size_class: selector.select_kernels(size_class) for size_class in SIZE_CLASSES}
        self.plans = dict(plans)
        torch.cuda.empty_cache()  # the reference forms' fp32 intermediates
        if all(plan.is_capturable for plan in plans.values()):
            self.capture_graphs()

    def _select_device(self) -> AbstractContextManager[object]:
        """Triton-language kernels and CUDA graphs go to the thread's current GPU."""
        return torch.cuda.device(self._device) if self._device.type == "cuda" else nullcontext()
