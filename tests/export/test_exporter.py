import json
import re
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from latechunk import Embedder, LatechunkError
from latechunk.bundle.loader import compute_checksums
from latechunk.bundle.manifest import Manifest
from latechunk.core.vectors import compute_cosines
from latechunk.utils.atomic_write import list_files
from latechunk_cli import main
from latechunk_export import export, write_stand_in
from support import ROOT, TEXTS

SHARD = "model-00002-of-00007.safetensors"


@pytest.fixture
def checkpoint(models, tmp_path):
    return shutil.copytree(models.get_checkpoint("tiny"), tmp_path / "checkpoint")


def edit_json(path, change):
    content = json.loads(path.read_bytes())
    change(content)
    path.write_text(json.dumps(content))


def edit_tensors(path, change):
    tensors = load_file(path)
    change(tensors)
    save_file(tensors, path)


def get_export_error(checkpoint, **options):
    output = checkpoint.parent / "output"
    with pytest.raises(LatechunkError) as error:
        export(checkpoint, output / "bundle", progress=False, **options)
    assert not list(output.glob("*"))
    return str(error.value)


def export_fingerprint(checkpoint):
    return export(
        checkpoint, checkpoint.parent / "b", precision="float", progress=False
    ).fingerprint


def test_fingerprint_is_independent_of_precision(models, shape):
    float_manifest, int8_manifest = (
        Manifest.read(models.get_bundle(shape, precision)) for precision in ("float", "int8")
    )
    assert float_manifest.fingerprint == int8_manifest.fingerprint


def test_fingerprint_covers_weights_tokenizer_and_config(models, checkpoint):
    fingerprints = [export_fingerprint(checkpoint)]
    assert fingerprints == [Manifest.read(models.get_bundle("tiny", "float")).fingerprint]
    edit_tensors(checkpoint / SHARD, lambda tensors: np.put(tensors[min(tensors)], -1, 0.5))
    fingerprints.append(export_fingerprint(checkpoint))
    edit_json(checkpoint / "config.json", lambda config: config.update(document_prefix="Doc: "))
    fingerprints.append(export_fingerprint(checkpoint))
    edit_json(checkpoint / "tokenizer.json", lambda tokenizer: tokenizer["model"]["merges"].pop())
    fingerprints.append(export_fingerprint(checkpoint))
    assert len(set(fingerprints)) == 4


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda c: c.update(model_type="llama"),
            "unsupported model_type='llama'. Supported: ",
        ),
        (lambda c: c.pop("embedding_dim"), "lacks the key 'embedding_dim'"),
        (lambda c: c["text_config"].pop("is_causal"), "must set is_causal to false"),
        (lambda c: c["text_config"].update(hidden_act="relu"), "sets hidden_act to 'relu'"),
        (lambda c: c["text_config"]["rope_parameters"].update(rope_type="yarn"), "'yarn'"),
        (lambda c: c["text_config"]["layer_types"].pop(), "must list 4 layer_types"),
        (lambda c: c["text_config"].update(intermediate_size=64), "shape [192, 128], expected"),
    ],
)
def test_export_rejects_unsupported_config(checkpoint, change, message):
    edit_json(checkpoint / "config.json", change)
    assert message in get_export_error(checkpoint)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t.pop(min(t)), "the tensor {} is missing"),
        (lambda t: t.update({"lm_head.weight": t[min(t)]}), "lm_head.weight is unexpected"),
        (lambda t: np.put(t[min(t)], 0, np.nan), "the tensor {} in"),
        (lambda t: t.update({min(t): t[min(t)].astype(np.int8)}), "has dtype I8, expected F32"),
    ],
)
def test_export_rejects_invalid_tensor(checkpoint, change, message):
    name = min(load_file(checkpoint / SHARD))
    edit_tensors(checkpoint / SHARD, change)
    assert message.format(name) in get_export_error(checkpoint)


def test_export_rejects_truncated_or_missing_weight_file(checkpoint):
    (checkpoint / SHARD).write_bytes((checkpoint / SHARD).read_bytes()[:-10])
    assert f"{SHARD} is truncated or damaged" in get_export_error(checkpoint)
    (checkpoint / SHARD).unlink()
    assert f"has no {SHARD}" in get_export_error(checkpoint)


def test_export_rejects_cls_pooling(tmp_path):
    checkpoint = write_stand_in(tmp_path / "checkpoint", "modernbert-tiny")
    (checkpoint / "modules.json").write_text('[{"type": "models.Pooling", "path": "pool"}]')
    (checkpoint / "pool").mkdir()
    (checkpoint / "pool/config.json").write_text('{"pooling_mode_cls_token": true}')
    assert "was not trained with mean pooling" in get_export_error(checkpoint)


def test_export_rejects_invalid_options(checkpoint, tmp_path):
    assert "target='tpu' is not one of" in get_export_error(checkpoint, target="tpu")
    assert "min_cosine=1.5" in get_export_error(checkpoint, min_cosine=1.5)
    (tmp_path / "short.txt").write_text("Too little.")
    assert "below the minimum of 256" in get_export_error(
        checkpoint, calibration=tmp_path / "short.txt"
    )
    assert "is not a directory" in get_export_error(tmp_path / "no" / "such")


def test_export_keeps_projections_in_float_to_reach_min_cosine(
    models, checkpoint, tmp_path, capsys
):
    int8_accuracy = Manifest.read(models.get_bundle("tiny", "int8")).accuracy
    assert int8_accuracy.float_layers == []
    threshold = 1 - (1 - int8_accuracy.mean_cosine) / 2
    assert (
        main(["export", str(checkpoint), "-o", str(tmp_path / "b"), f"--min-cosine={threshold}"])
        == 0
    )
    accuracy = Manifest.read(tmp_path / "b").accuracy
    assert accuracy.mean_cosine >= threshold
    assert accuracy.float_layers
    assert not any(re.fullmatch(r"layer-\d+", name) for name in accuracy.float_layers)
    assert ", ".join(accuracy.float_layers) in capsys.readouterr().out

    def compute_cosine_distance(model):
        fp32_embedder = models.get_embedder("tiny", "float")
        vectors = (
            embedder.embed_documents([TEXTS["german"]])[0].vectors
            for embedder in (model, fp32_embedder)
        )
        return 1 - compute_cosines(*vectors).mean()

    assert compute_cosine_distance(Embedder(tmp_path / "b")) < 0.7 * compute_cosine_distance(
        models.get_embedder("tiny", "int8")
    )


def test_custom_calibration_changes_weights_but_not_fingerprint(models, tmp_path):
    checkpoint, texts = models.get_checkpoint("modernbert-tiny"), ROOT / "tests/texts"
    manifest = export(checkpoint, tmp_path, calibration=texts, progress=False)
    default_manifest = Manifest.read(models.get_bundle("modernbert-tiny", "int8"))
    name = "weights/layer-00.int8.bin"
    assert manifest.checksums[name] != default_manifest.checksums[name]
    assert manifest.fingerprint == default_manifest.fingerprint


def test_int8_export_is_accurate_with_outliers_beyond_float16(tmp_path):
    checkpoint = write_stand_in(tmp_path / "checkpoint", outliers=True)
    manifest = export(checkpoint, tmp_path / "b", min_cosine=0, progress=False)
    assert manifest.accuracy.mean_cosine > 0.99


@pytest.mark.parametrize("interruption", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_interrupted_export_preserves_existing_bundle(models, checkpoint, tmp_path, interruption):
    bundle = shutil.copytree(models.get_bundle("tiny", "float"), tmp_path / "output" / "bundle")
    original_checksums = compute_checksums(bundle, list_files(bundle))
    # Without a delay, a progress line shows that even a fast export is calibrating.
    script = """
from latechunk.utils import progress
from latechunk_cli import main
progress.FIRST_LINE_SECONDS = progress.LINE_INTERVAL_SECONDS = 0
raise SystemExit(main())"""
    command = [sys.executable, "-c", script, "export", checkpoint, "-o", bundle]
    # A shell starts its background jobs with SIGINT ignored.
    reset_sigint = ["env", "--default-signal=INT"]
    with subprocess.Popen([*reset_sigint, *command], stderr=subprocess.PIPE, text=True) as process:
        next(line for line in process.stderr if "Calibrating" in line)
        process.send_signal(interruption)
        process.communicate()
    assert process.returncode != 0
    assert compute_checksums(bundle, list_files(bundle)) == original_checksums
    if interruption == signal.SIGKILL:  # the next export removes the staging directory
        export(checkpoint, bundle, precision="float", progress=False)
    assert list(bundle.parent.iterdir()) == [bundle]
