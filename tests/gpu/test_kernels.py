"""Every candidate kernel against its reference form: on a GPU, or in Triton's interpreter."""

import pytest
import torch

from kernel_cases import AWKWARD, CASES, QWEN_9B, CaseBuilder, list_all_kernels
from latechunk.engines.pytorch.batch_metadata import BatchMetadata, StaticShape
from latechunk.engines.pytorch.kernel_selection import MAX_ROW_ERROR, measure_error
from latechunk.engines.pytorch.kernels.common import get_capability

RAGGED_LENGTHS = [1, 131, 2, 64, 3]

# The interpreter computes in fp32, but for one int8 step and the delta rule's float16 inverse.
INTERPRETER_ERROR, INTERPRETER_ROUNDED_ERROR = 1e-5, 4e-3


def build_case(name, sizes, lengths, device, static_shape=None):
    dtype = torch.float32 if device == "cpu" else torch.bfloat16
    op, inputs = getattr(
        CaseBuilder(sizes, lengths, device, dtype, static_shape), f"build_{name}"
    )()
    if device != "cpu":
        return op, inputs, list_all_kernels(op, inputs, get_capability(torch.device(device)))
    kernels = {
        kernel.name: kernel
        for capability in ((8, 0), (8, 9), (9, 0), (10, 0))
        for kernel in list_all_kernels(op, inputs, capability)
        if not kernel.is_library and "hopper" not in kernel.name
    }
    return op, inputs, list(kernels.values())


def assert_kernels_match_reference(op, inputs, kernels, device):
    expected = op.run_reference(*inputs)
    errors = {x.name: measure_error(op, x.run(op, *inputs), expected) for x in kernels}
    is_rounded = getattr(op, "rotation", None) is not None or hasattr(op, "key_dim")
    tolerance = INTERPRETER_ROUNDED_ERROR if is_rounded else INTERPRETER_ERROR
    assert max(errors.values()) <= (tolerance if device == "cpu" else MAX_ROW_ERROR), errors


@pytest.fixture
def gpu(device):
    if device == "cpu":
        pytest.skip("needs a GPU")
    return device


@pytest.mark.parametrize("name", CASES)
def test_kernels_match_reference_on_ragged_batch_and_awkward_widths(name, kernel_device):
    case = build_case(name, AWKWARD, RAGGED_LENGTHS, kernel_device)
    assert_kernels_match_reference(*case, kernel_device)


@pytest.mark.parametrize("name", ["convolution", "delta_rule", "sliding_window_attention"])
def test_kernels_skip_the_empty_sequences_of_a_static_shape(name, kernel_device):
    case = build_case(name, AWKWARD, [3, 66], kernel_device, StaticShape(128, 6))
    assert_kernels_match_reference(*case, kernel_device)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("value", [float("nan"), float("inf")])
def test_quantizer_propagates_non_finite_value_to_its_own_row(value, kernel_device):
    op, inputs, kernels = build_case("quantize", AWKWARD, [5], kernel_device)
    inputs[0][3, 100] = value
    for kernel in kernels:
        *_, token_scales = kernel.run(op, *inputs)
        assert token_scales.isfinite().tolist() == [True, True, True, False, True]


@pytest.mark.parametrize("name", CASES)
def test_kernels_match_reference_at_the_9b_widths(name, gpu):
    assert_kernels_match_reference(*build_case(name, QWEN_9B, [*RAGGED_LENGTHS, 2500], gpu), gpu)


@pytest.mark.xdist_group("large")  # one at a time, since each takes up to 20 GB
@pytest.mark.parametrize("name", CASES)
def test_kernels_address_offsets_past_2_to_the_31(name, gpu):
    """262,144 rows at the 9B's widths. The last sequence must be what it is alone."""
    if torch.cuda.mem_get_info(gpu)[1] < 40e9:
        pytest.skip("needs a GPU with 40 GB")
    op, inputs, kernels = build_case(name, QWEN_9B, [512] * 512, gpu)
    last_batch = CaseBuilder(QWEN_9B, [512], gpu, torch.bfloat16).batch
    last_inputs = [
        last_batch if isinstance(x, BatchMetadata) else None if x is None else x[-512:]
        for x in inputs
    ]
    expected = op.run_reference(*last_inputs)
    for kernel in kernels:
        actual = tuple(None if x is None else x[-512:].clone() for x in kernel.run(op, *inputs))
        assert measure_error(op, actual, expected) <= MAX_ROW_ERROR, kernel.name
    del inputs, last_inputs
    torch.cuda.empty_cache()
