import json
import shutil

import pytest

from latechunk import LatechunkError
from latechunk_export.checkpoint import Checkpoint


def test_hub_error_keeps_its_cause(monkeypatch):
    def reject_download(*_, **__):
        raise OSError("401 Client Error.\n\nCannot access gated repo.\nPlease log in.")

    monkeypatch.setattr("huggingface_hub.snapshot_download", reject_download)
    with pytest.raises(LatechunkError, match=r"401 Client Error\. Cannot access gated .* log in"):
        Checkpoint("owner/gated")


@pytest.mark.parametrize("on_hub", [False, True])
def test_head_file_is_read_when_index_omits_it(models, tmp_path, monkeypatch, on_hub):
    directory = shutil.copytree(models.get_checkpoint("tiny"), tmp_path / "checkpoint")
    index_path = directory / "model.safetensors.index.json"
    index = json.loads(index_path.read_text())
    del index["weight_map"]["contextual_projection.weight"]
    index_path.write_text(json.dumps(index))

    def download_snapshot(_, revision, allow_patterns, tqdm_class):
        (snapshot := tmp_path / "snapshot").mkdir(exist_ok=True)
        for pattern in allow_patterns:
            for path in directory.glob(pattern):
                shutil.copy(path, snapshot)
        return snapshot

    monkeypatch.setattr("huggingface_hub.snapshot_download", download_snapshot)
    weights = Checkpoint("owner/model" if on_hub else directory).weights
    assert weights.keys() == Checkpoint(models.get_checkpoint("tiny")).weights.keys()
