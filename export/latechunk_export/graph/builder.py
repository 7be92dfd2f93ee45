"""A small builder for ONNX graphs, on onnx-ir."""

from collections import ChainMap
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from itertools import count
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import onnx_ir as ir
from onnx_ir import Value

from latechunk.utils.array_types import Array

MICROSOFT_DOMAIN = "com.microsoft"
LATECHUNK_DOMAIN = "latechunk"

Operand = Value | ir.ExternalTensor | Array | np.generic | int | float | list[int] | None
"""Every operand except a `Value` is a constant. Python numbers become int64 or float32."""

_T = TypeVar("_T")


class GraphBuilder:
    """Builds one ONNX graph. Calling the builder adds a node."""

    def __init__(self) -> None:
        self._inputs: list[Value] = []
        self._nodes: list[ir.Node] = []
        self._constants: dict[Hashable, Value] = {}
        self._cache: ChainMap[Hashable, Any] = ChainMap()
        self._id_counter = count()
        self.scope = ""
        """The prefix of each new node's name, so that a profile can be grouped by operator."""

    def add_input(self, name: str, dtype: ir.DataType, shape: Sequence[int | str]) -> Value:
        """Declare a graph input of this `name`, `dtype` and `shape`."""
        self._inputs.append(ir.val(name, dtype, shape))
        return self._inputs[-1]

    def __call__(self, op: str, *operands: Operand, **attributes: Any) -> Value:
        """Add a node with one output. `op` may be `domain.Name`."""
        return self.add_node(op, *operands, output_count=1, **attributes)[0]

    def add_node(
        self, op: str, *operands: Operand, output_count: int, **attributes: Any
    ) -> list[Value]:
        """Add the node `op` with `operands` and `attributes`, and return its outputs."""
        domain, _, op_type = op.rpartition(".")
        name = f"{self.scope}/{op_type}_{next(self._id_counter)}"
        inputs = [None if operand is None else self.to_value(operand) for operand in operands]
        values = [ir.val(f"{name}:{index}") for index in range(output_count)]
        node = ir.node(op_type, inputs, attributes, domain=domain, outputs=values, name=name)
        self._nodes.append(node)
        return values

    def get_or_build(self, key: Hashable, build: Callable[[], _T]) -> _T:
        """Return the value cached under `key`, such as position ids. A miss calls `build`."""
        if key not in self._cache:
            self._cache[key] = build()
        result: _T = self._cache[key]
        return result

    def get_or_build_local(self, key: Hashable, build: Callable[[], _T]) -> _T:
        """Like `get_or_build`, but a loop body does not inherit the outer graph's value."""
        return self.get_or_build((key, len(self._cache.maps)), build)

    def stack_loop(self, trip_count: Value, body: Callable[[Value], Value]) -> Value:
        """Stack `body(i)` for `i` in `range(trip_count)`. All results must have one shape."""
        with self._enter_loop_body() as (iteration, build_body):
            graph = build_body([], [_set_type(body(iteration), ir.TensorType(ir.DataType.FLOAT))])
        return self("Loop", trip_count, None, body=graph)

    def concat_loop(
        self, trip_count: Value, body: Callable[[Value], Value], axis: int = 0
    ) -> Value:
        """Concatenate `body(i)` for `i` in `range(trip_count)` along `axis`."""
        sequence = self.append_loop(self("SequenceEmpty"), trip_count, body)
        return self("ConcatFromSequence", sequence, axis=axis)

    def append_loop(
        self, initial: Value, trip_count: Value, body: Callable[[Value], Value]
    ) -> Value:
        """Append `body(i)` for `i` in `range(trip_count)` to the tensor sequence `initial`."""
        sequence_type = ir.SequenceType(ir.TensorType(ir.DataType.FLOAT))
        with self._enter_loop_body() as (iteration, build_body):
            sequence = ir.val(f"parts_{next(self._id_counter)}", type=sequence_type)
            graph = build_body(
                [sequence],
                [_set_type(self("SequenceInsert", sequence, body(iteration)), sequence_type)],
            )
        return self("Loop", trip_count, None, initial, body=graph)

    @contextmanager
    def isolate_cache(self) -> Iterator[None]:
        """Use an empty cache to build nodes for another batch, then restore cache and scope."""
        outer, self._cache = (self._cache, self.scope), ChainMap()
        yield
        self._cache, self.scope = outer

    def map_row_tiles(self, tile_rows: int, compute: Callable[[Value], Value], x: Value) -> Value:
        """Apply `compute` to `x` in tiles of `tile_rows` rows, to bound activation memory."""

        def compute_tile(iteration: Value) -> Value:
            start = self("Mul", iteration, [tile_rows])
            return compute(self("Slice", x, start, self("Add", start, tile_rows)))

        row_count = self("Squeeze", self("Shape", x, end=1))
        return self.concat_loop(
            self("Div", self("Add", row_count, tile_rows - 1), tile_rows), compute_tile
        )

    def add_output(
        self, name: str, value: Value, dtype: ir.DataType, shape: Sequence[int | str | None]
    ) -> Value:
        """Return `value` as a graph output of this `name`, `dtype` and `shape`."""
        output = _set_type(self("Identity", value), ir.TensorType(dtype))
        output.name, output.shape = name, ir.Shape(shape)
        return output

    def save(self, path: Path, outputs: Sequence[Value]) -> None:
        """Write the model with these `outputs` to `path`."""
        graph = ir.Graph(
            self._inputs,
            outputs,
            nodes=self._nodes,
            initializers=list(self._constants.values()),
            opset_imports={"": 23, MICROSOFT_DOMAIN: 1}
            | {n.domain: 1 for n in self._nodes if n.domain},
            name="latechunk",
        )
        model = ir.Model(graph, ir_version=11, producer_name="latechunk")
        ir.save(model, path)

    @contextmanager
    def _enter_loop_body(
        self,
    ) -> Iterator[tuple[Value, Callable[[list[Value], list[Value]], ir.Graph]]]:
        loop_id = next(self._id_counter)
        iteration = ir.val(f"step_{loop_id}", ir.DataType.INT64, [])
        condition = ir.val(f"running_{loop_id}", ir.DataType.BOOL, [])

        def build_body(inputs: list[Value], outputs: list[Value]) -> ir.Graph:
            next_condition = _set_type(self("Identity", condition), ir.TensorType(ir.DataType.BOOL))
            return ir.Graph(
                [iteration, condition, *inputs],
                [next_condition, *outputs],
                nodes=self._nodes,
                name=f"body_{loop_id}",
            )

        outer = self._nodes, self._cache
        self._nodes, self._cache = [], self._cache.new_child()
        yield iteration, build_body
        self._nodes, self._cache = outer

    def to_value(self, operand: Operand) -> Value:
        """Return `operand` as a graph value. Equal constants share one initializer."""
        if isinstance(operand, Value):
            return operand
        key: Hashable
        tensor: Any
        if isinstance(operand, ir.ExternalTensor):
            # Stages that repeat one stage's weights each get their own copy in memory.
            tensor = copy(operand)
            key = tensor.name = f"{self.scope.partition('/')[0]}/{operand.name}"
        else:
            array = np.asarray(operand, np.float32 if type(operand) is float else None)
            key = (array.dtype, array.shape, array.tobytes())
            tensor = ir.tensor(array, name=f"constant_{len(self._constants)}")
        if key not in self._constants:
            self._constants[key] = ir.val(
                tensor.name, tensor.dtype, tensor.shape, const_value=tensor
            )
        return self._constants[key]


def _set_type(value: Value, value_type: ir.TypeProtocol) -> Value:
    value.type = value_type
    return value
