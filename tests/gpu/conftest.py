import pytest


@pytest.fixture(scope="session")
def device(request):
    return request.config.getoption("--device")


@pytest.fixture
def kernel_device(device, monkeypatch):
    """A GPU, or the CPU with Triton's interpreter."""
    if device == "cpu":
        monkeypatch.setenv("TRITON_INTERPRET", "1")
    return device
