import numpy as np
import onnx_ir as ir
from hypothesis import given, settings
from hypothesis import strategies as st

from latechunk.engines.onnx_runtime import create_cpu_session
from latechunk_export.graph.builder import GraphBuilder
from latechunk_export.quantization.gptq import HessianAccumulator
from latechunk_export.quantization.int8 import quantize_linear
from latechunk_export.quantization.rotation import create_hadamard_matrix
from latechunk_export.targets.cpu.linear import build_int8_matmul


def calibrate_and_quantize(weight, x):
    hessian = HessianAccumulator(x.shape[1])
    hessian.add_batch(x)
    return quantize_linear(weight, hessian)


def smooth_and_rotate(x, smoothing):
    rotation = create_hadamard_matrix(x.shape[1])
    return ((x / smoothing).reshape(-1, len(rotation)) @ rotation).reshape(x.shape)


@settings(max_examples=25)
@given(st.sampled_from([6, 64, 96, 200]), st.integers(0, 2**16), st.sampled_from([0, 1, 50]))
def test_adjacent_weights_cannot_saturate_int16(in_features, seed, offset):
    rng = np.random.default_rng(seed)
    weight = rng.standard_t(2, (40, in_features)).astype(np.float32) + offset
    weight[0] = 0
    x = rng.standard_normal((50, in_features), np.float32) + offset
    x[:, 1] = 0
    smoothing, values, scales = calibrate_and_quantize(weight, x)
    assert np.isfinite(smoothing).all()
    assert np.isfinite(scales).all()
    pairs = 255 * values.astype(int).reshape(-1, 2, 40)
    assert pairs.clip(min=0).sum(axis=1).max() <= 32767
    assert pairs.clip(max=0).sum(axis=1).min() >= -32768


def test_int8_matmul_is_exact_on_worst_case_input(tmp_path):
    rng = np.random.default_rng(0)
    weight, x = rng.standard_normal((2, 256, 1024), np.float32)
    _, values, _ = calibrate_and_quantize(weight, x)
    g = GraphBuilder()
    output = build_int8_matmul(
        g, g.add_input("x", ir.DataType.UINT8, ["rows", 1024]), values, np.ones(256, "f")
    )
    g.save(tmp_path / "matmul.onnx", [g.add_output("y", output, ir.DataType.FLOAT, ["rows", 256])])
    for row_count in (1, 7):
        [y] = create_cpu_session(tmp_path / "matmul.onnx").run(
            None, {"x": np.full((row_count, 1024), 255, "B")}
        )
        np.testing.assert_array_equal(
            y, np.tile(127 * values.sum(axis=0, dtype=int), (row_count, 1))
        )


def test_gptq_has_lower_error_than_round_to_nearest():
    rng = np.random.default_rng(0)
    weight = rng.standard_normal((64, 128), np.float32)
    calibration_inputs, held_out_inputs = rng.standard_normal(
        (2, 1000, 128), np.float32
    ) + np.float32(2)
    smoothing, values, scales = calibrate_and_quantize(weight, calibration_inputs)
    round_to_nearest = np.rint(smooth_and_rotate(weight, 1 / smoothing).T / scales)

    def compute_mse(matrix):
        return np.square(
            smooth_and_rotate(held_out_inputs, smoothing) @ (matrix * scales)
            - held_out_inputs @ weight.T
        ).mean()

    assert compute_mse(values) < 0.5 * compute_mse(round_to_nearest)
