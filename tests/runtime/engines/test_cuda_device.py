"""Device discovery and load errors, with a fake CUDA driver."""

import os
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest

from latechunk import Embedder, LatechunkError
from latechunk.bundle.loader import Bundle
from latechunk.engines import cuda_device, resolve_devices
from latechunk.engines.onnx_runtime import OnnxEngine
from latechunk.scheduler.stats import SchedulerStats
from latechunk.server.auth import KeyStore
from latechunk.server.backend.metrics import MetricCollector

bindings = pytest.importorskip("cuda.bindings.driver")

pytestmark = pytest.mark.skipif(
    cuda_device.count_gpus() > 0, reason="this machine has a real driver"
)

DRIVER_SOURCE = """
#include <string.h>
static int context, depth;
int cuInit(unsigned flags) { return 0; }
static int cuDriverGetVersion(int *version) { *version = 13000; return 0; }
int cuDeviceGetCount(int *count) { *count = 2; return 0; }
static int cuDeviceGet(int *device, int ordinal) { *device = ordinal; return 0; }
static int cuDeviceGetName(char *name, int size, int device) {
    strcpy(name, device ? "Second" : "First");
    return 0;
}
static int cuDeviceGetAttribute(int *value, int attribute, int device) {
    *value = attribute == 75 ? 8 : attribute == 76 ? 9 : 0;
    return 0;
}
static int cuDevicePrimaryCtxRetain(void **result, int device) { *result = &context; return 0; }
static int cuCtxPushCurrent(void *pushed) { depth++; return pushed != &context; }
static int cuCtxPopCurrent(void **popped) { depth--; *popped = &context; return 0; }
static int cuMemGetInfo(size_t *free, size_t *total) {
    *free = (size_t)70 << 30;
    *total = (size_t)80 << 30;
    return depth != 1;
}
#define EXPORT(function) if (!strcmp(name, #function)) *address = function;
int cuGetProcAddress_v2(const char *name, void **address, int version, size_t flags, int *status) {
    *address = 0;
    EXPORT(cuInit) EXPORT(cuDriverGetVersion) EXPORT(cuDeviceGetCount) EXPORT(cuDeviceGet)
    EXPORT(cuDeviceGetName) EXPORT(cuDeviceGetAttribute) EXPORT(cuDevicePrimaryCtxRetain)
    EXPORT(cuCtxPushCurrent) EXPORT(cuCtxPopCurrent) EXPORT(cuMemGetInfo)
    return 0;
}
"""


@pytest.fixture(scope="module")
def driver_environment(tmp_path_factory):
    """Environment variables with which a subprocess loads `DRIVER_SOURCE` as its driver."""
    if not shutil.which("cc"):
        pytest.skip("the fake driver requires a C compiler")
    directory = tmp_path_factory.mktemp("driver")
    command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", directory / "libcuda.so.1"]
    subprocess.run(command, input=DRIVER_SOURCE, text=True, check=True)
    return os.environ | {"LD_LIBRARY_PATH": str(directory)}


@pytest.fixture
def driver_state(monkeypatch):
    """Patch the bindings, because a driver library cannot be unloaded from this process."""
    state = SimpleNamespace(status=0, gpu_count=2, version=13000, capability=9, free_gib=70)
    outputs = {
        "cuInit": lambda: (),
        "cuDriverGetVersion": lambda: (state.version,),
        "cuDeviceGetCount": lambda: (state.gpu_count,),
        "cuDeviceGet": lambda: (0,),
        "cuDeviceGetName": lambda: (b"Fake\0 ",),
        "cuDeviceGetAttribute": lambda: (state.capability,),
        "cuDevicePrimaryCtxRetain": lambda: (None,),
        "cuCtxPushCurrent": lambda: (),
        "cuCtxPopCurrent": lambda: (None,),
        "cuMemGetInfo": lambda: (state.free_gib << 30, 80 << 30),
    }
    for name, get_outputs in outputs.items():
        monkeypatch.setattr(
            bindings, name, lambda *_, get=get_outputs: (bindings.CUresult(state.status), *get())
        )
    return state


def test_gpu_info_is_read_through_cuda_bindings(driver_environment):
    code = """
from latechunk.engines.cuda_device import *
validate_gpu("cuda:1", 2**30)
print(count_gpus(), get_gpu_info("cuda:1"))"""
    output = subprocess.check_output(
        [sys.executable, "-c", code], env=driver_environment, text=True
    )
    assert output == f"2 {cuda_device.GpuInfo('Second', (8, 9), 70 << 30, 80 << 30)}\n"


@pytest.mark.parametrize("target", ["cuda", "cuda-w8a8"])
def test_gpu_bundle_does_not_fall_back_to_cpu(models, target):
    with pytest.raises(LatechunkError, match=r"NVIDIA driver.*(--target cpu|nvidia-smi)"):
        Embedder(models.get_bundle("tiny", "float", target))


@pytest.mark.parametrize(("target", "extra"), [("cuda", "cuda"), ("cuda-w8a8", "cpu,w8a8")])
def test_missing_bindings_mean_no_gpu(models, driver_state, monkeypatch, target, extra):
    bundle = models.get_bundle("tiny", "float", target)
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    assert cuda_device.count_gpus() == 0
    with pytest.raises(LatechunkError, match=rf"cuda.bindings is not installed.*\[{extra}\]"):
        Embedder(bundle)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("status", 100, r"CUDA_ERROR_NO_DEVICE \(100\).*nvidia-smi"),
        ("gpu_count", 1, "device='cuda:1' does not exist: 1 GPUs are visible"),
        ("version", 12080, "supports CUDA 12.*driver 580"),
        ("capability", 7, r"\(Fake\) has compute capability 7.7, and 8.0 is required"),
        ("free_gib", 1, "has 1.1 GB free, and the model requires.*--precision int8"),
        ("gpu_count", 2, r"no CUDA provider.*pip install '\.\[cuda\]'"),
    ],
)
def test_load_error_names_cause_and_remedy(models, driver_state, name, value, message):
    setattr(driver_state, name, value)
    with pytest.raises(LatechunkError, match=message):
        Embedder(models.get_bundle("tiny", "float", "cuda"), device="cuda:1")


@pytest.mark.filterwarnings("ignore:Specified provider")
def test_load_fails_when_cuda_provider_does_not_start(models, driver_state, monkeypatch):
    monkeypatch.setattr("onnxruntime.get_available_providers", lambda: ["CUDAExecutionProvider"])
    with pytest.raises(LatechunkError, match="could not load the CUDA 13 libraries"):
        Embedder(models.get_bundle("tiny", "float", "cuda"))


def test_load_fails_when_torch_has_no_cuda(models, driver_state):
    with pytest.raises(LatechunkError, match="install a build of it for CUDA"):
        Embedder(models.get_bundle("tiny", "float", "cuda-w8a8"))


def test_load_reports_out_of_memory(models, monkeypatch):
    import torch

    def raise_out_of_memory(*_):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")

    bundle = models.get_bundle("tiny", "float")
    monkeypatch.setattr(OnnxEngine, "compute", raise_out_of_memory)
    with pytest.raises(LatechunkError, match=r"ran out of memory while loading.*Free some"):
        Embedder(bundle)


def test_resolve_devices_follows_target(models, driver_state):
    cpu_bundle = Bundle(models.get_bundle("tiny", "float"))
    cuda_bundle = Bundle(models.get_bundle("tiny", "float", "cuda"))
    assert resolve_devices(cuda_bundle, None) == resolve_devices(cuda_bundle, "cuda") == ["cuda:0"]
    assert resolve_devices(cuda_bundle, "all") == ["cuda:0", "cuda:1"]
    assert resolve_devices(cpu_bundle, "all") == ["cpu"]
    with pytest.raises(LatechunkError, match="device='cpu': a bundle with the target 'cuda' runs"):
        resolve_devices(cuda_bundle, "cpu")


def test_serve_without_cuda_bindings_warns_when_gpu_is_idle(models, driver_environment):
    code = """
import sys
from latechunk_cli import main
sys.modules["cuda"] = None
from latechunk.server.launcher.launcher import Server
Server.watch = lambda _: None
main(sys.argv[1:])"""
    ports = [f"--{name}-port=0" for name in ("grpc", "http", "metrics", "api")]
    command = [sys.executable, "-c", code, "serve", models.get_bundle("tiny", "int8"), *ports]
    run = subprocess.run(command, capture_output=True, text=True, env=driver_environment)
    assert "leaves the GPU idle" in run.stderr


def test_metrics_include_gpu_memory(driver_state):
    scheduler = SimpleNamespace(stats=SchedulerStats(), engines=[SimpleNamespace(device="cuda:1")])
    admission = SimpleNamespace(count_queued_tokens=len, estimate_queue_seconds=len)
    updates = MetricCollector("search", "1", scheduler, admission, KeyStore()).collect()
    labels = {"device": "cuda:1", "model": "search"}
    assert [(name, *rest) for name, _, *rest in updates if "gpu" in name] == [
        ("latechunk_gpu_memory_used_bytes", "GAUGE", labels, 10 << 30),
        ("latechunk_gpu_memory_total_bytes", "GAUGE", labels, 80 << 30),
    ]
