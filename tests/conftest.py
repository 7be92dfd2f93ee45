import logging
import sys
from contextlib import ExitStack
from functools import cache
from importlib import import_module
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from latechunk import Client, Embedder
from latechunk.engines import cuda_device
from latechunk.server.repository import deploy_bundle
from latechunk.utils import progress
from latechunk_export import export, write_stand_in
from latechunk_export.checkpoint import Checkpoint
from support import ALIASES, DEFAULT_MODEL, ROOT, SHAPES, start_server

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=100,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
progress.FIRST_LINE_SECONDS = 1e6  # a test's stderr must not depend on the machine's speed

GPU_TESTS = ROOT.resolve() / "tests" / "gpu"
QUICK_TESTS = [
    "cli",
    "released/test_fingerprints.py",
    "released/test_format_1.py",
    "released/test_index_updates.py",
    "runtime/bundle",
    "runtime/client/test_load_balancer.py",
    "runtime/client/test_retry.py",
    "runtime/corpus/test_ranking.py",
    "runtime/corpus/test_tables.py",
    "runtime/frontend/test_sections.py",
    "runtime/scheduler/test_queue.py",
    "runtime/server/backend/test_admission.py",
    "runtime/server/backend/test_slicing.py",
    "runtime/server/test_config.py",
    "runtime/test_protocol.py",
    "runtime/text/test_chunking.py",
    "runtime/text/test_sentence_boundaries.py",
    "runtime/text/test_windows.py",
    "runtime/utils",
    "triton_models/test_channel.py",
]
ADAPTERS = {"jina-tiny": "text-matching"}


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="run QUICK_TESTS, without torch")
    parser.addoption(
        "--device", default="cuda:0" if cuda_device.count_gpus() else "cpu", help="for tests/gpu"
    )


def pytest_configure(config):
    if config.getoption("--quick"):
        config.args = [str(ROOT / "tests" / path) for path in QUICK_TESTS]
        sys.modules["torch"] = None  # importing it now raises ImportError
    # Triton chooses its compiler or its interpreter when a kernel is defined, so that is first.
    paths = [Path(argument.partition("::")[0]).resolve() for argument in config.args]
    runs_kernels = any(GPU_TESTS in (x, *x.parents) or x in GPU_TESTS.parents for x in paths)
    if runs_kernels and not cuda_device.count_gpus():
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("TRITON_INTERPRET", "1")
            import_module("latechunk.engines.pytorch.kernels.candidates")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Split a CPU run into two halves of about equal time, which share few bundles."""
    if config.getoption("--device") != "cpu" or not config.pluginmanager.hasplugin("xdist"):
        return
    for item in items:
        is_compute_bound = item.nodeid.startswith(
            (
                "tests/export",
                "tests/gpu",
                "tests/runtime/engines",
                "tests/runtime/integrations/test_recipes.py",
            )
        )
        item.add_marker(pytest.mark.xdist_group("compute" if is_compute_bound else "processes"))


class ModelCache:
    """Checkpoints, bundles and servers, each created on first use."""

    def __init__(self, directory, stack):
        self._directory, self._stack = directory, stack
        for name in dir(self):
            if name.startswith("get_"):
                setattr(self, name, cache(getattr(self, name)))

    def get_checkpoint(self, shape):
        if shape == "outliers":
            return write_stand_in(self._directory / shape, outliers=True)
        return DEFAULT_MODEL if shape == "real" else write_stand_in(self._directory / shape, shape)

    def get_bundle(self, shape, precision, target="cpu"):
        directory = self._directory / f"{shape}-{precision}-{target}"
        options = {"target": target, "precision": precision, "progress": False}
        options["adapter"] = ADAPTERS.get(shape)
        export(
            self.get_checkpoint(shape), directory, min_cosine=0.999 * (shape == "real"), **options
        )
        return directory

    def get_embedder(self, shape, precision):
        return self._stack.enter_context(Embedder(self.get_bundle(shape, precision)))

    def get_reference_model(self, shape):
        from latechunk_bench.reference.model import ReferenceModel  # it imports torch

        return ReferenceModel(Checkpoint(self.get_checkpoint(shape), adapter=ADAPTERS.get(shape)))

    def get_server(self, shape, precision):
        repository = self._directory / f"{shape}-{precision}-dépôt"
        deploy_bundle(self.get_bundle(shape, precision), repository)
        return self._stack.enter_context(start_server(repository, api_port=0, aliases=ALIASES))

    def get_client(self, shape, precision):
        return self._stack.enter_context(Client(self.get_server(shape, precision).address))


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    with ExitStack() as stack:
        yield ModelCache(tmp_path_factory.mktemp("models"), stack)


@pytest.fixture(params=SHAPES)
def shape(request):
    return request.param


@pytest.fixture(params=["embedder", "client"])
def model(request, models, shape):
    """Each architecture's float stand-in, in this process and through Triton."""
    return getattr(models, f"get_{request.param}")(shape, "float")


@pytest.fixture
def log_events():
    """The name and fields of each event that latechunk logs in this process during the test."""
    events, logger, handler = [], logging.getLogger("latechunk"), logging.Handler()
    handler.emit = lambda record: events.append((record.msg.name, record.msg.fields))
    previous_level = logger.level
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    yield events
    logger.removeHandler(handler)
    logger.setLevel(previous_level)


@pytest.fixture
def short_sections(monkeypatch):
    """Split raw text at the size of given chunks, so that a short text takes several requests."""
    monkeypatch.setattr("latechunk.frontend.sections._MIN_TEXT_SECTION_CHARACTERS", 0)


@pytest.fixture(scope="session")
def published_model_directory():
    """The 9B's own config and tokenizer, which the repository does not carry."""
    directory = ROOT.parent / "shared" / "model"
    if not directory.is_dir():
        pytest.skip("the 9B's published files are not in ../shared/model")
    return directory
