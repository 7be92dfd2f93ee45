"""ONNX external data: a stage's large tensors, streamed to disk so that none stays in memory."""

import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import onnx_ir as ir

from latechunk.utils.array_types import Array, FloatArray
from latechunk_export.checkpoint import Weight
from latechunk_export.quantization.gptq import HessianAccumulator
from latechunk_export.quantization.int8 import quantize_linear, quantize_table

_ALIGNMENT = 4096  # lets ONNX Runtime map a tensor instead of copying it
_TRANSPOSE_ROWS = 64


@dataclass(frozen=True)
class Int8Matrix:
    values: ir.ExternalTensor
    scales: FloatArray
    smoothing: FloatArray
    """The SmoothQuant divisor of each input channel, shared by the matrices of one projection."""

    @property
    def name(self) -> str:
        return str(self.values.name)

    def read_stored(self) -> Array:
        """Return the values as `[in_features, out_features]`."""
        tensor = self.values
        flat = np.fromfile(tensor.path, np.int8, tensor.size, offset=tensor.offset or 0)
        return flat.reshape(len(self.smoothing), -1)

    def read(self) -> Array:
        """Return the values as `[out_features, in_features]`."""
        stored = self.read_stored()
        transposed = np.empty(stored.shape[::-1], np.int8)
        # Tiled, because numpy's own transpose misses the cache on every element.
        for start in range(0, len(stored), _TRANSPOSE_ROWS):
            rows = slice(start, start + _TRANSPOSE_ROWS)
            transposed[:, rows] = stored[rows].T
        return transposed


class WeightFile:
    """The external data file of the stage `name` in `bundle_directory`."""

    def __init__(self, bundle_directory: Path, name: str, *, int8: bool = False) -> None:
        self.int8 = int8
        self.matrices: dict[str, Int8Matrix] = {}
        self._bundle_directory, self._name = bundle_directory, name
        self._location = f"weights/{name}.{'int8' if int8 else 'float'}.bin"
        self._tensors: dict[str, ir.ExternalTensor] = {}
        self._lock = threading.Lock()  # stages that load in parallel share the RoPE tables

    def create_for_target(self, target: str) -> "WeightFile":
        """Return an empty file for the same stage, in the layout of `target`."""
        return WeightFile(self._bundle_directory, f"{self._name}.{target}", int8=self.int8)

    def get_or_write_tensor(
        self, name: str, get_blocks: Callable[[], Iterable[Array]]
    ) -> ir.ExternalTensor:
        """Return the tensor `name`. The first call writes it from `get_blocks()`."""
        with self._lock:
            if name not in self._tensors:
                self._tensors[name] = self._append_tensor(name, get_blocks())
            return self._tensors[name]

    def get_or_write_float(
        self, weight: Weight, dtype: ir.DataType = ir.DataType.FLOAT
    ) -> ir.ExternalTensor:
        """Return `weight` as a tensor of `dtype`."""
        numpy_dtype = dtype.numpy()
        return self.get_or_write_tensor(
            weight.name,
            lambda: (block.astype(numpy_dtype, copy=False) for block in weight.iter_row_blocks()),
        )

    def get_or_write_int8_table(self, table: Weight) -> tuple[ir.ExternalTensor, ir.ExternalTensor]:
        """Return the int8 values and the scales of the embedding `table`."""
        scales = []

        def iter_blocks() -> Iterable[Array]:
            for block, block_scales in quantize_table(table.iter_row_blocks()):
                scales.append(block_scales)
                yield block

        values = self.get_or_write_tensor(table.name, iter_blocks)
        return values, self.get_or_write_tensor(f"{table.name}.scales", lambda: scales)

    def quantize(self, weights: Sequence[Weight], hessian: HessianAccumulator) -> None:
        """Quantize and append `weights`, which share the input that `hessian` describes."""
        stacked = np.concatenate([weight.read() for weight in weights])
        smoothing, values, scales = quantize_linear(stacked, hessian)
        start = 0
        for weight in weights:
            columns = slice(start, start + weight.shape[0])
            tensor = self._append_tensor(weight.name, [values[:, columns]])
            self.matrices[weight.name] = Int8Matrix(tensor, scales[columns], smoothing)
            start = columns.stop

    def is_quantized(self, *weights: Weight) -> bool:
        """Return whether all `weights` have int8 matrices in this file."""
        return all(weight.name in self.matrices for weight in weights)

    def remove_matrices(self, weights: Iterable[Weight]) -> None:
        """Return `weights` to float, and rewrite the file without their int8 values."""
        for weight in weights:
            self.matrices.pop(weight.name, None)
        stored = {name: matrix.read_stored() for name, matrix in self.matrices.items()}
        self.delete()
        for name, values in stored.items():
            self.matrices[name] = replace(
                self.matrices[name], values=self._append_tensor(name, [values])
            )

    def delete(self) -> None:
        (self._bundle_directory / self._location).unlink(missing_ok=True)
        self._tensors.clear()

    def _append_tensor(self, name: str, blocks: Iterable[Array]) -> ir.ExternalTensor:
        path = self._bundle_directory / self._location
        path.parent.mkdir(exist_ok=True)
        with path.open("ab") as file:
            file.write(bytes(-file.tell() % _ALIGNMENT))
            offset, row_count = file.tell(), 0
            for block in blocks:
                file.write(np.ascontiguousarray(block).view(np.uint8).data)
                row_count += len(block)
            length = file.tell() - offset
        dtype, shape = ir.DataType.from_numpy(block.dtype), ir.Shape([row_count, *block.shape[1:]])
        return ir.ExternalTensor(
            self._location,
            offset,
            length,
            dtype,
            shape=shape,
            name=name,
            base_dir=self._bundle_directory,
        )
