"""Runs a bundle's fused graph on one device, a step at a time."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor

from latechunk.core.batch import INPUT_IDS
from latechunk.engines.pytorch.batch_metadata import BatchMetadata
from latechunk.engines.pytorch.fusion import NODE_TYPES, Step, fuse_graph, pool_chunks
from latechunk.engines.pytorch.operators import Operator, Outputs
from latechunk.errors import LatechunkError

type OperatorRunner = Callable[[Operator, list[Any]], Outputs]
"""Computes a fused operator's outputs from its inputs."""


def run_reference(op: Operator, inputs: list[Any]) -> Outputs:
    return op.run_reference(*inputs)


class GraphExecutor:
    """`dtype` is the type of the activations between fused operators."""

    def __init__(self, path: Path, device: torch.device, dtype: torch.dtype) -> None:
        graph = ir.load(path).graph
        if unknown := {node.op_type for node in graph} - NODE_TYPES:
            raise LatechunkError(f"{path} uses the operator {min(unknown)}: upgrade latechunk")
        self.aborted = False
        self.steps = fuse_graph(graph, device, dtype)
        table: Any = next(node for node in graph if node.op_type == "Embed").inputs[1]
        self.vocab_size: int = table.shape[0]
        self._inputs, self._outputs = list(graph.inputs), list(graph.outputs)
        pool_index = [step.operation for step in self.steps].index(pool_chunks)
        self._encoder, self._head = self.steps[:pool_index], self.steps[pool_index:]
        self._hidden_states = self._head[0].inputs[0]
        last_readers = {value: step for step in self._encoder for value in step.inputs}
        self._released: dict[Step, list[ir.Value]] = {step: [] for step in self.steps}
        for value, step in last_readers.items():
            if value is not None and value is not self._hidden_states:
                self._released[step].append(value)

    def encode(self, batch: BatchMetadata, run_operator: OperatorRunner) -> Tensor:
        """Return every token's last hidden state."""
        values = self._run_steps(self._encoder, self._bind_inputs(batch), run_operator)
        hidden_states: Tensor = values[self._hidden_states]
        return hidden_states

    def pool(self, hidden_states: Tensor, batch: BatchMetadata) -> list[Tensor]:
        """Return the graph's outputs."""
        values = self._bind_inputs(batch) | {self._hidden_states: hidden_states}
        values = self._run_steps(self._head, values, run_reference)
        return [values[output] for output in self._outputs]

    def _bind_inputs(self, batch: BatchMetadata) -> dict[ir.Value | None, Any]:
        """`batch` stands for both the sequence offsets and the chunk spans."""
        return {value: batch.ids if value.name == INPUT_IDS else batch for value in self._inputs}

    def _run_steps(
        self, steps: Sequence[Step], values: dict[ir.Value | None, Any], run: OperatorRunner
    ) -> dict[ir.Value | None, Any]:
        values[None] = None
        for step in steps:
            if self.aborted:
                raise LatechunkError("it was interrupted")
            operation, inputs = step.operation, [values[value] for value in step.inputs]
            outputs = (
                run(operation, inputs) if isinstance(operation, Operator) else operation(*inputs)
            )
            values.update(zip(step.outputs, outputs, strict=True))
            for value in self._released[step]:
                del values[value]
        return values
