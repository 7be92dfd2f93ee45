"""The checks, timings and cache that choose a kernel, with deliberately faulty candidates."""

import logging
import math

import pytest
import torch

from latechunk.engines.pytorch import kernel_selection
from latechunk.engines.pytorch.graph_executor import GraphExecutor
from latechunk.engines.pytorch.kernel_selection import REFERENCE, KernelSelector
from latechunk.engines.pytorch.kernels.candidates import Kernel
from latechunk.engines.pytorch.size_classes import SMALL_CLASSES


def create_faulty_kernel(name, corrupt):
    def run(op, *inputs):
        outputs = [None if x is None else x.clone() for x in op.run_reference(*inputs)]
        corrupt(next(x for x in reversed(outputs) if x is not None))
        return tuple(outputs)

    return Kernel(name, run)


FAULTY = [
    create_faulty_kernel("last row", lambda x: x[-1:].mul_(1.1)),
    create_faulty_kernel("NaN", lambda x: x[:1].fill_(math.nan)),
    create_faulty_kernel("raises", lambda x: 1 / 0),
]
SLOW, FAST = Kernel("slow", REFERENCE.run), Kernel("fast", REFERENCE.run)


@pytest.fixture
def select_kernels(models, device, monkeypatch, tmp_path):
    """Timings are scripted, and `select_kernels.timed` lists the kernels that were timed."""
    path = models.get_bundle("modernbert-tiny", "int8", "cuda-w8a8") / "model.onnx"
    executor = GraphExecutor(path, torch.device(device), torch.bfloat16)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))

    def measure_milliseconds(case, kernel):
        select.timed.append(kernel.name)
        return {"slow": 3.0, "fast": 2.0}.get(kernel.name, 1.0)

    def select(kernels):
        select.timed = []
        monkeypatch.setattr(kernel_selection, "list_kernels", lambda *_: kernels)
        plan = KernelSelector(executor, torch.device(device)).select_kernels(SMALL_CLASSES[0])
        select.is_capturable = plan.is_capturable
        return {kernel.name for kernel in plan.kernels.values()}

    monkeypatch.setattr(kernel_selection, "_measure_milliseconds", measure_milliseconds)
    return select


def test_fastest_correct_kernel_is_chosen_logged_and_timed_once(select_kernels, monkeypatch):
    messages = []
    monkeypatch.setattr(
        logging.Logger, "_log", lambda _, level, text, args: messages.append(text % args)
    )
    monkeypatch.setattr(logging.Logger, "isEnabledFor", lambda self, _: "latechunk" in self.name)
    assert select_kernels([*FAULTY, SLOW, FAST]) == {"fast"}
    assert set(select_kernels.timed) == {"slow", "fast"}
    for text in ("using fast", "not using last row", "not using NaN", "ZeroDivisionError"):
        assert any(text in message for message in messages), text
    assert select_kernels([*FAULTY, SLOW, FAST]) == {"fast"}
    assert select_kernels.timed == []


def test_new_candidate_is_timed(select_kernels):
    assert select_kernels([SLOW]) == {"slow"}
    assert select_kernels([SLOW, FAST]) == {"fast"}


def test_cached_choice_is_checked_again(select_kernels):
    assert select_kernels([SLOW, FAST]) == {"fast"}
    assert select_kernels([SLOW, Kernel("fast", FAULTY[0].run)]) == {"slow"}


def test_damaged_cache_is_replaced(select_kernels, tmp_path):
    select_kernels([SLOW, FAST])
    [path] = tmp_path.rglob("*.json")
    path.write_text(path.read_text()[:100])
    assert select_kernels([SLOW, FAST]) == {"fast"}
    assert select_kernels.timed


def test_reference_form_runs_without_cuda_graphs_if_every_kernel_fails(select_kernels):
    assert select_kernels(FAULTY) == {"reference"}
    assert not select_kernels.is_capturable
