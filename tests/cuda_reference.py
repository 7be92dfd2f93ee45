"""Run a `cuda` graph on the CPU, one node at a time.

Each node runs on ONNX Runtime's CPU kernel in fp32, and its result is cast to the dtype that it has
on the GPU, which reproduces overflow and loss of precision. Packed attention and SwiGLU have no CPU
kernel, so they use reference implementations.
"""

from itertools import pairwise

import numpy as np
import onnx_ir as ir
import onnxruntime
import torch

from latechunk.core.batch import ModelOutput, add_token_offsets, pack_sequences

HALF_DTYPES = ("bfloat16", "float16")


def run_cuda_graph(bundle, sequences):
    model = ir.load(bundle / "model.onnx")
    inputs, sessions = add_token_offsets(pack_sequences(sequences)), {}
    values = {value: inputs[value.name] for value in model.graph.inputs}
    values |= {value: value.const_value.numpy() for value in model.graph.initializers.values()}
    last_consumers = {value: node for node in model.graph for value in node.inputs}
    for node in model.graph:
        operands = [values.get(value) for value in node.inputs]
        for value in node.inputs:
            if last_consumers[value] is node:
                values.pop(value, None)
        values.update(zip(node.outputs, run_node(node, operands, model, sessions), strict=True))
    return ModelOutput(*(values[value] for value in model.graph.outputs))


def run_node(node, operands, model, sessions):
    if node.op_type == "Cast":
        with np.errstate(over="ignore"):
            return [operands[0].astype(ir.DataType(node.attributes["to"].value).numpy())]
    half_dtypes = [x.dtype for x in operands if x is not None and x.dtype.name in HALF_DTYPES]
    fp32_operands = [
        x.astype(np.float32) if x is not None and x.dtype in half_dtypes else x for x in operands
    ]
    if node.op_type == "PackedMultiHeadAttention":
        results = [
            compute_packed_attention(*fp32_operands, num_heads=node.attributes["num_heads"].value)
        ]
    elif node.op_type == "SwiGLU":
        results = [
            torch.nn.functional.silu(torch.from_numpy(fp32_operands[0])).numpy() * fp32_operands[1]
        ]
    else:
        feeds = {f"x{index}": x for index, x in enumerate(fp32_operands) if x is not None}
        key = node.op_type, str(node.attributes), *((name, x.dtype) for name, x in feeds.items())
        if key not in sessions:
            sessions[key] = create_node_session(node, feeds, model)
        results = sessions[key].run(None, feeds)
    return [
        x.astype(half_dtypes[0]) if half_dtypes and x.dtype == np.float32 else x for x in results
    ]


def create_node_session(node, feeds, model):
    inputs = {name: ir.val(name, ir.DataType.from_numpy(x.dtype)) for name, x in feeds.items()}
    node_copy = ir.node(
        node.op_type,
        [inputs.get(f"x{index}") for index in range(len(node.inputs))],
        dict(node.attributes),
        domain=node.domain,
        outputs=[ir.val(f"y{index}") for index in range(len(node.outputs))],
    )
    graph = ir.Graph(
        inputs.values(), node_copy.outputs, nodes=[node_copy], opset_imports=model.opset_imports
    )
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    proto = ir.to_proto(ir.Model(graph, ir_version=model.ir_version))
    return onnxruntime.InferenceSession(
        proto.SerializeToString(), options, ["CPUExecutionProvider"]
    )


def compute_packed_attention(q, k, v, bias, token_offsets, cu_seqlens, *, num_heads):
    """Follow the operator's schema, and check `token_offsets` as the unfused kernel reads it."""
    assert bias is None
    assert q.shape == k.shape == v.shape
    assert sorted(token_offsets.ravel()) == list(range(token_offsets.size))
    results = []
    for row, (start, end) in enumerate(pairwise(cu_seqlens)):
        padded_indices = row * token_offsets.shape[1] + np.arange(end - start)
        np.testing.assert_array_equal(token_offsets.ravel()[start:end], padded_indices)
        qkv = (
            torch.from_numpy(x[start:end]).view(1, end - start, num_heads, -1) for x in (q, k, v)
        )
        output = torch.nn.functional.scaled_dot_product_attention(*(x.transpose(1, 2) for x in qkv))
        results.append(output[0].transpose(0, 1).flatten(1).numpy())
    return np.concatenate(results)
