import subprocess
import sys

import pytest

from latechunk_cli.app import COMMANDS


def run_without_modules(modules, code):
    import_blocker = f"""
import sys
from importlib.machinery import PathFinder
class Finder(PathFinder):
    @classmethod
    def find_spec(cls, name, *others):
        return None if name in {modules.split()} else super().find_spec(name, *others)
sys.meta_path[sys.meta_path.index(PathFinder)] = Finder
"""
    return subprocess.run(
        [sys.executable, "-c", import_blocker + code], capture_output=True, text=True
    )


def test_client_needs_no_engine_and_no_tokenizer(models):
    address = models.get_server("tiny", "float").address
    code = f"from latechunk import Client; print(Client({address!r}).embed_queries(['a']).shape)"
    result = run_without_modules(
        "onnxruntime tokenizers torch transformers icu4py pyarrow psutil", code
    )
    assert result.stdout == "(1, 2048)\n", result.stderr


def test_export_and_engine_need_no_torch(models, tmp_path):
    code = f"""
from latechunk import Embedder
from latechunk_export import export
export({str(models.get_checkpoint("modernbert-tiny"))!r}, {str(tmp_path)!r})
print(Embedder({str(tmp_path)!r}).embed_queries(['a']).shape)"""
    result = run_without_modules("torch transformers", code)
    assert result.stdout == "(1, 128)\n", result.stderr


def test_embed_and_search_need_only_cpu_extra(models, tmp_path):
    index, bundle = str(tmp_path / "index"), str(models.get_bundle("tiny", "float"))
    code = f"""
from latechunk_cli import main
main(["embed", {__file__!r}, "-o", {index!r}, "--model", {bundle!r}])
main(["search", {index!r}, "imports"])"""
    result = run_without_modules("pandas ray psutil scipy torch", code)
    assert f"1. {__file__}" in result.stdout, result.stderr


@pytest.mark.parametrize("variable", ["HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"])
@pytest.mark.parametrize(("timeout", "expected"), [(300, 300), (10**10, 2_147_483)])
def test_hub_timeout_is_clamped_to_epoll_range(monkeypatch, variable, timeout, expected):
    monkeypatch.setenv(variable, str(timeout))
    code = f"import latechunk, huggingface_hub.constants as constants; print(constants.{variable})"
    assert run_without_modules("", code).stdout == f"{expected}\n"


def test_help_imports_no_numpy_or_grpc():
    code = """
from latechunk_cli import app, main
for names in [(), ("eval",), *app.COMMANDS]:
    assert main([*names, "--help"]) == 0"""
    result = run_without_modules("numpy grpc joblib", code)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("Usage: latechunk") == len(COMMANDS) + 2


def test_engine_command_imports_no_cyclopts():
    code = "from latechunk_cli import main; main(['engine', '--socket-fd=999'])"
    assert "--socket-fd=999 is not a socket" in run_without_modules("cyclopts rich", code).stderr


@pytest.mark.parametrize(
    ("missing", "code", "extra"),
    [
        ("tokenizers", "from latechunk import Embedder", "cpu"),
        ("onnxruntime", "import latechunk_export", "cpu"),
        ("onnxruntime", "from latechunk import Embedder; Embedder({cpu!r})", "cpu"),
        ("torch", "from latechunk import Embedder; Embedder({w8a8!r}, device='cpu')", "cpu,w8a8"),
    ],
)
def test_missing_extra_error_names_install_command(models, missing, code, extra):
    cpu, w8a8 = models.get_bundle("tiny", "float"), models.get_bundle("tiny", "float", "cuda-w8a8")
    result = run_without_modules(missing, code.format(cpu=str(cpu), w8a8=str(w8a8)))
    assert f"pip install '.[{extra}]'" in result.stderr


def test_pytorch_engine_needs_no_onnxruntime(models):
    bundle = str(models.get_bundle("tiny", "float", "cuda-w8a8"))
    code = f"import latechunk; print(latechunk.Embedder({bundle!r}, device='cpu').info.device)"
    result = run_without_modules("onnxruntime transformers", code)
    assert result.stdout == "cpu\n", result.stderr
