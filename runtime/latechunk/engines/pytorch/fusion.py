"""The fusion pass: it maps runs of a graph's coarse nodes to fused operators.

It matches data flow alone, and so holds no model code.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import cache, partial
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from latechunk.engines.pytorch import nodes
from latechunk.engines.pytorch.batch_metadata import BatchMetadata
from latechunk.engines.pytorch.operators import (
    GLU_GROUP,
    ROTATION_SIZE,
    Attention,
    CausalConvolution,
    DeltaGates,
    GatedDeltaRule,
    Norm,
    NormRope,
    Operator,
    Outputs,
    Rowwise,
    ScaledMatmul,
)

type Values = Sequence[ir.Value | None]


@dataclass(frozen=True, eq=False)
class Step:
    """A fused operator, or a function of plain PyTorch. A value of None is absent."""

    operation: Operator | Callable[..., Outputs]
    inputs: Values
    outputs: Values


class _Stage(IntEnum):
    """The stages of `Rowwise`, in order."""

    ADD = 0
    NORM = 1
    BIAS = 2
    ACTIVATE = 3
    SCALE = 4
    CAST = 5


_STAGES = {
    "Add": _Stage.ADD,
    "Norm": _Stage.NORM,
    "Activate": _Stage.ACTIVATE,
    "Gate": _Stage.ACTIVATE,
    "Scale": _Stage.SCALE,
    "Int8Linear": _Stage.CAST,
    "ToBfloat16": _Stage.CAST,
}

NODE_TYPES = {
    *(*_STAGES, *nodes.NODE_FUNCTIONS, "Head", "Rotary"),
    *("Attention", "GatedDeltaRule", "Linear", "Pool", "Positions"),
}


def fuse_graph(graph: ir.Graph, device: torch.device, dtype: torch.dtype) -> list[Step]:
    """Return the steps in order, with their weights on `device` and activations of `dtype`."""
    return _FusionPass(graph, device, dtype).run()


class _FusionPass:
    def __init__(self, graph: ir.Graph, device: torch.device, dtype: torch.dtype) -> None:
        self._device, self._dtype = device, dtype
        self._indices = {node: index for index, node in enumerate(graph)}
        self._fused: set[ir.Node] = set()
        self._steps: dict[ir.Node, list[Step]] = {node: [] for node in graph}
        self._quantized: dict[ir.Node, Values] = {}
        self._load = cache(self._read_tensor)  # the RoPE tables are shared

    def run(self) -> list[Step]:
        # Specific patterns go first, since `Rowwise` would take their norms and gates.
        self._visit_nodes({"Attention"}, self._fuse_attention)
        self._visit_nodes({"GatedDeltaRule"}, self._fuse_delta_rule)
        self._visit_nodes({"DeltaGates"}, self._fuse_delta_gates)
        self._visit_nodes({"Linear"}, self._fuse_float_matmul)
        self._visit_nodes({"Int8Linear"}, self._fuse_int8_matmul)
        self._visit_nodes(set(_STAGES), self._fuse_rowwise)
        self._visit_nodes(NODE_TYPES, self._map_node)
        self._load.cache_clear()
        return [step for steps in self._steps.values() for step in steps]

    def _visit_nodes(self, op_types: set[str], visit: Callable[[ir.Node], None]) -> None:
        for node in self._indices:
            if node.op_type in op_types and node not in self._fused:
                visit(node)

    def _fuse_attention(self, node: ir.Node) -> None:
        attributes, (q, k, _, batch) = _get_attributes(node), _get_inputs(node)
        chains = [_match_producers(x, "Norm", "Rotary", "ToBfloat16") for x in (q, k)]
        head_dim, norms = attributes["size"], self._match_head_norms(chains, attributes["size"])
        if norms is not None and all("Rotary" in chain for chain in chains):
            q_tables, k_tables = (self._load_weights(chain["Rotary"]) for chain in chains)
            if q_tables[0].shape == k_tables[0].shape:
                rope = NormRope(self._dtype, head_dim, q_tables, k_tables, *norms)
                self._add_chains(node, rope, chains, batch)
        attention = Attention(head_dim, attributes.get("reach"))
        self._add_step(node, Step(attention, node.inputs, node.outputs), node)

    def _fuse_delta_rule(self, node: ir.Node) -> None:
        key_dim, (q, k, v, *_, batch) = _get_attributes(node)["size"], _get_inputs(node)
        chains = [_match_producers(x, "CausalConvolution", "Norm", "ToBfloat16") for x in (q, k)]
        norms = self._match_head_norms(chains, key_dim)
        chains.append(_match_producers(v, "CausalConvolution", "ToBfloat16"))
        if norms and all("CausalConvolution" in chain for chain in chains):
            taps = tuple(self._load_weights(chain["CausalConvolution"])[0] for chain in chains)
            self._add_chains(node, CausalConvolution(self._dtype, taps, *norms), chains, batch)
        self._add_step(node, Step(GatedDeltaRule(key_dim), node.inputs, node.outputs), node)

    def _match_head_norms(
        self, chains: list[dict[str, ir.Node]], head_dim: int
    ) -> list[Norm] | None:
        """Return the norms if all chains have the same per-head RMSNorm or none, else None."""
        norms = [self._load_norm(chain["Norm"]) for chain in chains if "Norm" in chain]
        settings = [(norm.kind, len(norm.weight), norm.epsilon) for norm in norms]
        return norms if not norms or settings == [("rms", head_dim, norms[0].epsilon)] * 2 else None

    def _add_chains(
        self, anchor: ir.Node, op: Operator, chains: list[dict[str, ir.Node]], batch: ir.Value
    ) -> None:
        runs = [list(chain.values()) for chain in chains]
        inputs, outputs = [run[0].inputs[0] for run in runs], [run[-1].outputs[0] for run in runs]
        fused = (node for run in runs for node in run)
        self._add_step(anchor, Step(op, [*inputs, batch], outputs), *fused)

    def _fuse_delta_gates(self, node: ir.Node) -> None:
        linears = [_match_producers(x, "Linear").get("Linear") for x in _get_inputs(node)[:2]]
        decay, beta = linears
        if not decay or not beta:
            return
        normalized = _get_inputs(decay)[0]
        source = normalized.producer()
        if not source or source.op_type != "Norm" or set(normalized.consumers()) != {decay, beta}:
            return
        norm = self._load_norm(source)
        weight = torch.cat([self._read_tensor(_get_inputs(x)[1]) for x in (decay, beta)])
        if norm.kind == "rms" and len(norm.weight) == weight.shape[1]:
            a_log, dt_bias = self._load_weights(node)
            gates = DeltaGates(weight * norm.weight, a_log, dt_bias, norm.epsilon)
            step = Step(gates, source.inputs[:1], node.outputs)
            self._add_step(node, step, source, decay, beta, node)

    def _fuse_float_matmul(self, node: ir.Node) -> None:
        """One GEMM serves all the `Linear` nodes that read an input at one precision."""
        x, first_weight = _get_inputs(node)
        linears = [
            other
            for other in sorted(x.consumers(), key=self._indices.__getitem__)
            if other.op_type == "Linear" and _get_inputs(other)[1].dtype == first_weight.dtype
        ]
        weights = [self._read_tensor(_get_inputs(linear)[1]) for linear in linears]
        weight, widths = torch.cat(weights), [len(weight) for weight in weights]
        if first_weight.dtype == ir.DataType.BFLOAT16:
            weight = weight.to(self._dtype)
        multiply = partial(_multiply_and_split, weight=weight, widths=widths)
        self._add_step(node, Step(multiply, [x], [y.outputs[0] for y in linears]), *linears)

    def _fuse_int8_matmul(self, node: ir.Node) -> None:
        """The node itself stays unfused, since its quantizer ends a `Rowwise`."""
        weight, scales = (self._read_tensor(value) for value in _get_inputs(node)[2:])
        widths, outputs = list(_get_attributes(node)["widths"]), list(node.outputs)
        bias, activation, gated = None, None, False
        users = [_get_only_consumer(value) for value in outputs]
        if len(adds := [x for x in users if x and _get_stage(x) == _Stage.BIAS]) == len(users):
            bias = torch.cat([self._load_weights(add)[0] for add in adds])
            outputs = [add.outputs[0] for add in adds]
            users = [_get_only_consumer(value) for value in outputs]
            self._fused.update(adds)
        # A `Gate` reads up and then gate, and the matrix holds gate and then up.
        if (user := users[0]) and set(users) == {user} and list(user.inputs) == outputs[::-1]:
            gated = user.op_type == "Gate" and widths[0] % GLU_GROUP == 0
            if gated or user.op_type == "Activate":
                activation, outputs = _get_attributes(user)["activation"], list(user.outputs)
                self._fused.add(user)
        if gated:
            weight, scales = _interleave_halves(weight), _interleave_halves(scales)
            bias = None if bias is None else _interleave_halves(bias)
        matmul = ScaledMatmul(self._dtype, weight, scales, bias, activation, gated)
        quantized = self._quantized[node] = [ir.Value(), ir.Value()]
        product = outputs if len(outputs) == 1 else [ir.Value()]
        self._add_step(node, Step(matmul, quantized, product))
        if len(outputs) > 1:
            split = partial(torch.split_with_sizes, split_sizes=widths, dim=1)
            self._add_step(node, Step(split, product, outputs))

    def _fuse_rowwise(self, first: ir.Node) -> None:
        chain, stored = self._match_rowwise(first)
        last = chain[max(chain)]
        add, activate = chain.get(_Stage.ADD), chain.get(_Stage.ACTIVATE)
        gate = activate.inputs[1] if activate and activate.op_type == "Gate" else None
        rotation, outputs = None, self._quantized.get(last, [last.outputs[0], None])
        if last.op_type == "Int8Linear":
            block = self._load(_get_inputs(last)[1]).to(self._dtype)
            identity = torch.eye(ROTATION_SIZE // len(block)).to(block)
            rotation, dtype = torch.kron(identity, block), torch.int8
        elif last.op_type == "ToBfloat16" or _feeds_only_bfloat16_matmuls(last.outputs[0]):
            dtype = self._dtype
        else:
            dtype = torch.float32
        if last is first and last.op_type == "ToBfloat16":  # no copy where the type is right
            self._add_step(last, Step(lambda x: (x.to(dtype),), last.inputs, last.outputs), last)
            return
        bias, scale = (
            self._load_weights(chain[stage])[0] if stage in chain else None
            for stage in (_Stage.BIAS, _Stage.SCALE)
        )
        total, normalized = stored.get(_Stage.ADD), stored.get(_Stage.BIAS)
        rowwise = Rowwise(
            dtype,
            norm=self._load_norm(chain[_Stage.NORM]) if _Stage.NORM in chain else None,
            bias=bias,
            activation=_get_attributes(activate)["activation"] if activate else None,
            scale=scale,
            rotation=rotation,
            stores_sum=total is not None,
            stores_normalized=normalized is not None,
        )
        inputs = [first.inputs[0], add.inputs[1] if add else None, gate]
        self._steps[last].insert(0, Step(rowwise, inputs, [total, normalized, *outputs]))
        self._fused.update(chain.values())

    def _match_rowwise(self, node: ir.Node) -> tuple[dict[_Stage, ir.Node], dict[_Stage, ir.Value]]:
        """Return the longest chain from `node`, and the values in it that other nodes read."""
        chain: dict[_Stage, ir.Node] = {}
        stored: dict[_Stage, ir.Value] = {}
        index_limit = len(self._indices)  # the chain's step must precede those other nodes
        while (stage := _get_stage(node)) is not None:
            chain[stage], value = node, node.outputs[0]
            users = sorted(value.consumers(), key=self._indices.__getitem__)
            if not users or value.is_graph_output():
                break
            node, *others = users
            next_stage = _get_stage(node)
            if next_stage is None or next_stage <= stage or node in self._fused:
                break
            if list(node.inputs).count(value) != 1 or node.inputs[0] is not value:
                break
            if self._indices[node] >= index_limit:
                break
            if others:
                if stage != _Stage.ADD and not stage <= _Stage.BIAS < next_stage:
                    break
                stored[_Stage.ADD if stage == _Stage.ADD else _Stage.BIAS] = value
                index_limit = min(index_limit, self._indices[others[0]])
        return chain, stored

    def _map_node(self, node: ir.Node) -> None:
        inputs = [value for value in _get_inputs(node) if not value.is_initializer()]
        if node.op_type == "Positions":
            step = Step(_get_positions, inputs, node.outputs)
        elif node.op_type == "Pool":
            step = Step(pool_chunks, inputs, node.outputs)
        else:
            function = nodes.get_node_function(node.op_type, _get_attributes(node))
            step = Step(
                partial(_call_node, function, self._load_weights(node)), inputs, node.outputs
            )
        self._add_step(node, step, node)

    def _add_step(self, anchor: ir.Node, step: Step, *fused: ir.Node) -> None:
        """Run `step` at the position of `anchor`, in place of the nodes `fused`."""
        self._steps[anchor].append(step)
        self._fused.update(fused)

    def _load_norm(self, node: ir.Node) -> Norm:
        attributes = _get_attributes(node)
        return Norm(self._load_weights(node)[0], attributes["kind"], attributes["epsilon"])

    def _load_weights(self, node: ir.Node) -> tuple[Tensor, ...]:
        return tuple(self._load(value) for value in _get_inputs(node) if value.is_initializer())

    def _read_tensor(self, value: ir.Value) -> Tensor:
        stored: Any = value.const_value
        copied = torch.from_numpy(np.array(stored.numpy()).reshape(-1).view(np.uint8))
        if isinstance(stored, ir.ExternalTensor):
            stored.release()  # its mapped pages would count as resident
        dtype = getattr(torch, stored.dtype.numpy().name)
        return copied.view(dtype).reshape(stored.shape.numpy()).to(self._device)


def pool_chunks(hidden_states: Tensor, batch: BatchMetadata) -> Outputs:
    return (batch.pool_chunks(hidden_states),)


def _get_positions(batch: BatchMetadata) -> Outputs:
    return (batch.positions,)


def _call_node(function: Callable[..., Any], weights: Sequence[Tensor], *inputs: Tensor) -> Outputs:
    result = function(*inputs, *weights)
    return result if isinstance(result, tuple) else (result,)


def _multiply_and_split(x: Tensor, weight: Tensor, widths: list[int]) -> Outputs:
    return tuple(nodes.apply_linear(x, weight).split_with_sizes(widths, 1))


def _interleave_halves(tensor: Tensor) -> Tensor:
    return torch.unflatten(tensor, 0, (2, -1, GLU_GROUP)).transpose(0, 1).flatten(0, 2).contiguous()


def _get_inputs(node: ir.Node) -> list[ir.Value]:
    return [value for value in node.inputs if value is not None]


def _get_attributes(node: ir.Node) -> dict[str, Any]:
    return {name: attribute.value for name, attribute in node.attributes.items()}


def _get_stage(node: ir.Node) -> _Stage | None:
    if node.op_type == "Add" and _get_inputs(node)[1].is_initializer():
        return _Stage.BIAS
    return _STAGES.get(node.op_type)


def _get_only_consumer(value: ir.Value) -> ir.Node | None:
    consumers = value.consumers()
    return consumers[0] if len(consumers) == 1 and not value.is_graph_output() else None


def _feeds_only_bfloat16_matmuls(value: ir.Value) -> bool:
    return not value.is_graph_output() and all(
        node.op_type == "Linear" and _get_inputs(node)[1].dtype == ir.DataType.BFLOAT16
        for node in value.consumers()
    )


def _match_producers(value: ir.Value, *op_types: str) -> dict[str, ir.Node]:
    """Return the unbranched chain that ends in `value`. It has some of `op_types`, in order."""
    chain: dict[str, ir.Node] = {}
    for op_type in reversed(op_types):
        node = value.producer()
        if node and node.op_type == op_type and _get_only_consumer(value):
            chain, value = {op_type: node} | chain, _get_inputs(node)[0]
    return chain
