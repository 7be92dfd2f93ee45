"""The fusion pass, on every architecture's graph."""

from collections import Counter

import onnx_ir as ir
import pytest
import torch

from latechunk.engines.pytorch import operators as ops
from latechunk.engines.pytorch.graph_executor import GraphExecutor
from latechunk.errors import LatechunkError

LAYER_COUNT = 4
HYBRID = {
    "DeltaGates": 3,
    "CausalConvolution": 3,
    "GatedDeltaRule": 3,
    "NormRope": 1,
    "Attention": 1,
}
ROTARY = {"NormRope": LAYER_COUNT, "Attention": LAYER_COUNT}
MIXERS = {
    "tiny": HYBRID,
    "modernbert-tiny": ROTARY,
    "qwen3-tiny": ROTARY,
    "nemotron-tiny": ROTARY,
    "jina-tiny": ROTARY,
    "bert-tiny": {"Attention": LAYER_COUNT},
    "xlm-roberta-tiny": {"Attention": LAYER_COUNT},
}


def load_executor(path):
    return GraphExecutor(path, torch.device("cpu"), torch.bfloat16)


@pytest.mark.parametrize("shape", MIXERS)
def test_each_gemm_has_one_rowwise_kernel_and_the_mlp_activation_is_an_epilogue(models, shape):
    steps = load_executor(models.get_bundle(shape, "int8", "cuda-w8a8") / "model.onnx").steps
    fused = [step.operation for step in steps if isinstance(step.operation, ops.Operator)]
    counts = Counter(type(op).__name__ for op in fused)
    assert (
        4 * LAYER_COUNT < counts.pop("Rowwise") <= 4 * LAYER_COUNT + 2
    )  # the embedding's, the last
    assert counts == {"ScaledMatmul": 4 * LAYER_COUNT} | MIXERS[shape]
    epilogues = [op for op in fused if isinstance(op, ops.ScaledMatmul) and op.activation]
    assert len(epilogues) == LAYER_COUNT


def test_unknown_node_type_asks_for_an_upgrade(models, tmp_path):
    model = ir.load(models.get_bundle("tiny", "int8", "cuda-w8a8") / "model.onnx")
    model.graph[3].op_type = "Hyena"
    ir.save(model, tmp_path / "model.onnx")
    with pytest.raises(LatechunkError, match="operator Hyena: upgrade latechunk"):
        load_executor(tmp_path / "model.onnx")
