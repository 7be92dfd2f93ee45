import gzip
import json
import math

import numpy as np

from latechunk.bundle.loader import compute_checksums
from latechunk.utils.atomic_write import list_files
from latechunk_bench.reference.model import ReferenceModel
from latechunk_export import write_stand_in
from latechunk_export.checkpoint import Checkpoint
from latechunk_export.models.registry import detect_architecture
from latechunk_export.stand_in.configs import create_stand_in_config


def test_stand_in_is_deterministic_per_seed(models, tmp_path):
    def compute_directory_checksums(directory):
        return compute_checksums(directory, list_files(directory))

    expected = compute_directory_checksums(models.get_checkpoint("tiny"))
    assert compute_directory_checksums(write_stand_in(tmp_path)) == expected
    assert compute_directory_checksums(write_stand_in(tmp_path, seed=1)) != expected


def test_9b_stand_in_has_published_parameter_count(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(create_stand_in_config("9b", {})))
    tensors = detect_architecture(Checkpoint(tmp_path)).list_tensors()
    backbone = [shape for name, shape in tensors.items() if name.startswith("language_model.")]
    assert (len(backbone), sum(map(math.prod, backbone))) == (426, 7_936_684_544)


def test_9b_config_and_added_tokens_match_published_files(
    published_model_directory, models, tmp_path
):
    (tmp_path / "config.json").write_text(json.dumps(create_stand_in_config("9b", {})))
    assert detect_architecture(Checkpoint(tmp_path)) == detect_architecture(
        Checkpoint(published_model_directory)
    )

    def get_added_tokens(tokenizer_json):
        return {(token["content"], token["special"]) for token in tokenizer_json["added_tokens"]}

    published_json = json.loads(
        gzip.decompress((published_model_directory / "tokenizer.json.gz").read_bytes())
    )
    assert get_added_tokens(
        Checkpoint(models.get_checkpoint("tiny")).read_json("tokenizer.json")
    ) == get_added_tokens(published_json)


def test_outliers_exceed_float16_range(tmp_path):
    reference_model = ReferenceModel(Checkpoint(write_stand_in(tmp_path, outliers=True)))
    model, abs_maxima = reference_model.load_whole_model(), []
    for module in (model.layers[1].input_layernorm, model.layers[1].mlp.down_proj):
        module.register_forward_pre_hook(lambda _, inputs: abs_maxima.append(inputs[0].abs().max()))
    model(input_ids=model.embed_tokens.weight.new_tensor([[5, 6, 7]]).long())
    assert len(abs_maxima) == 2
    assert min(abs_maxima) > np.finfo(np.float16).max
