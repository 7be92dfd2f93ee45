"""The GPU targets on `--device`: a GPU where there is one, and otherwise PyTorch on the CPU."""

from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import onnxruntime
import pytest
import triton

from latechunk import Embedder
from latechunk.bundle.loader import Bundle
from latechunk.core.batch import pack_sequences
from latechunk.core.vectors import compute_cosines
from latechunk.engines import load_engines
from latechunk.engines.pytorch.engine import TorchEngine
from latechunk.engines.pytorch.kernel_selection import REFERENCE
from latechunk_export.stand_in.configs import SHAPES
from support import EDGE_CASE_DOCUMENTS, create_random_sequence, run_graph

# On a GPU these replay CUDA graphs, one of them filled to its last row and sequence.
BATCHES = [[1], [8] * 4, [5, 1, 70, 33], [1, 3, 64, 65, 129, 900], [2] * 150]
ARCHITECTURES = [shape for shape in SHAPES if shape != "9b"]


@pytest.fixture(params=["cuda", "cuda-w8a8"])
def target(request, device):
    providers = onnxruntime.get_available_providers()
    if request.param == "cuda" and (device == "cpu" or "CUDAExecutionProvider" not in providers):
        pytest.skip("needs a GPU and onnxruntime-gpu")
    return request.param


@cache
def get_engine(bundle, device):
    return load_engines(Bundle(bundle), device, None)[0]


def create_sequences(batch):
    """Each has its own seed, so that the rounding of one does not dominate a mean."""
    return [create_random_sequence(length, seed) for seed, length in enumerate(batch)]


@cache
def compute_expected(reference_model):
    return np.concatenate(
        reference_model.compute_pooled([s for batch in BATCHES for s in create_sequences(batch)])
    )


def measure_errors(run, reference_model):
    pooled = [run(create_sequences(batch)).pooled for batch in BATCHES]
    return 1 - compute_cosines(np.concatenate(pooled), compute_expected(reference_model))


def assert_as_accurate_as_the_cpu_target(engine, models, shape):
    """They share their int8 weights. bfloat16 between matmuls adds a little."""
    reference_model, on_cpu = models.get_reference_model(shape), models.get_bundle(shape, "int8")
    actual = measure_errors(lambda batch: engine.run(pack_sequences(batch)), reference_model)
    assert (
        actual.mean()
        <= 1.25 * measure_errors(lambda batch: run_graph(on_cpu, batch), reference_model).mean()
    )


def test_float_matches_transformers(models, shape, target, device):
    engine = get_engine(models.get_bundle(shape, "float", target), device)
    assert (
        measure_errors(
            lambda batch: engine.run(pack_sequences(batch)), models.get_reference_model(shape)
        ).max()
        <= 1e-5
    )


@pytest.mark.parametrize("shape", ["tiny", "modernbert-tiny", "outliers"])
def test_int8_is_as_accurate_as_on_the_cpu_target(models, shape, target, device):
    engine = get_engine(models.get_bundle(shape, "int8", target), device)
    assert_as_accurate_as_the_cpu_target(engine, models, shape)


def test_embedder_gives_the_vectors_of_the_cpu_target(models, shape, target, device):
    documents = [*EDGE_CASE_DOCUMENTS.values()]
    on_cpu = models.get_embedder(shape, "float")
    with Embedder(models.get_bundle(shape, "float", target), device=device) as model:
        assert (model.info.device, model.info.fingerprint) == (device, on_cpu.info.fingerprint)
        both = (each.embed_documents(documents, window=8192) for each in (model, on_cpu))
        pairs = zip(*both, strict=True)
        assert min(compute_cosines(a.vectors, b.vectors).min() for a, b in pairs) >= 0.99999


@pytest.mark.parametrize("shape", ARCHITECTURES)
def test_whole_pass_on_kernels_is_as_accurate_as_the_cpu_target(models, shape, kernel_device):
    bundle, on_cpu = models.get_bundle(shape, "int8", "cuda-w8a8"), models.get_bundle(shape, "int8")
    engine = TorchEngine(Bundle(bundle), kernel_device, threads=2)
    assert all(REFERENCE not in plan.kernels.values() for plan in engine.plans.values())
    sequences = create_sequences([5, 1, 70, 33])
    reference = np.concatenate(models.get_reference_model(shape).compute_pooled(sequences))
    actual = 1 - compute_cosines(engine.run(pack_sequences(sequences)).pooled, reference)
    assert (
        actual.mean()
        <= 1.25 * (1 - compute_cosines(run_graph(on_cpu, sequences).pooled, reference)).mean()
    )


def test_new_lengths_compile_nothing_on_any_thread(models, shape, device, monkeypatch):
    if device == "cpu":
        pytest.skip("needs a GPU; test_kernel_compilation.py checks the kernels' cache keys")
    engine, compiled = get_engine(models.get_bundle(shape, "int8", "cuda-w8a8"), device), []
    monkeypatch.setattr(
        triton.knobs.runtime, "jit_cache_hook", lambda **x: compiled.append(x["repr"])
    )
    with ThreadPoolExecutor(1) as other_thread:
        other_thread.submit(assert_as_accurate_as_the_cpu_target, engine, models, shape).result()
    for batch in ([17], [1025], [1537], [4096], [4601], [1] * 17, [1] * 500, [3] * 500, [512] * 32):
        engine.run(pack_sequences(create_sequences(batch)))
    assert compiled == []
