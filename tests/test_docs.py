import re
import subprocess
import sys

from latechunk_bench.evaluation.loaders import load_dataset
from latechunk_cli import main
from support import DEFAULT_MODEL, ROOT


def run_python_block(page, old, new, directory):
    [code] = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    command = [sys.executable, "-c", code.replace(old, new)]
    return subprocess.run(command, cwd=directory, capture_output=True, text=True)


def test_plain_tritonclient_example_runs(models, shape, tmp_path):
    server = models.get_server(shape, "int8")
    address, embedding_dim = server.address, server.info.dimensions[-1]
    run = run_python_block("docs/wire.md", "localhost:8001", address, tmp_path)
    assert run.stdout == f"(2, {embedding_dim})\n(1, {embedding_dim})\n", run.stderr


def test_search_example_runs(models, tmp_path):
    bundle = str(models.get_bundle("modernbert-tiny", "int8"))
    main(
        [
            "embed",
            str(ROOT / "examples/documents"),
            "-o",
            str(tmp_path / "index"),
            "--model",
            bundle,
        ]
    )
    run = run_python_block("docs/indexes.md", '"bundle"', repr(bundle), tmp_path)
    assert run.stdout.count("examples/documents/") == 5, run.stderr


def test_example_of_a_labelled_set_loads(tmp_path):
    [lines] = re.findall(r"```json\n(.*?)```", (ROOT / "docs/evaluation.md").read_text(), re.DOTALL)
    (tmp_path / "set.jsonl").write_text(lines)
    dataset = load_dataset(str(tmp_path / "set.jsonl"))
    [(start, end)] = dataset.queries[0].gold[0].answers
    assert dataset.get_text(0)[start:end] == "It pays $900."


def test_readme_example_runs(models, tmp_path):
    """On a stand-in, which exports in a second."""
    checkpoint = str(models.get_checkpoint("modernbert-tiny"))
    run = run_python_block("README.md", DEFAULT_MODEL, checkpoint, tmp_path)
    assert re.fullmatch(r"\[\s*(-?\d\.\d+\s*){2}\]\n", run.stdout), run.stderr
