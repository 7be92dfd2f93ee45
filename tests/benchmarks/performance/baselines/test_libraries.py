"""The library baselines compute the same vectors as the bundle."""

import pytest
import torch

from latechunk.bundle.loader import Bundle
from latechunk.core.vectors import compute_cosines
from latechunk_bench.performance.baselines.libraries import load_baseline
from support import run_graph


@pytest.mark.parametrize("architecture", ["bert", "xlm-roberta", "jina"])
def test_transformers_baseline_runs_post_norm_architectures(models, tmp_path, architecture):
    bundle = Bundle(models.get_bundle(f"{architecture}-tiny", "float"))
    checkpoint = str(models.get_checkpoint(f"{architecture}-tiny"))
    baseline = load_baseline(
        "transformers-fp32",
        checkpoint,
        str(tmp_path),
        threads=torch.get_num_threads(),
        devices=[],
        layer_repeats=1,
        adapter=bundle.manifest.adapter,
        window=512,
    )
    sequence = bundle.load_tokenizer().encode_document(
        ["The pump starts.", "", "It then runs for an hour."]
    )
    request = {"sequences": [{"ids": sequence.ids.tolist(), "spans": sequence.spans.tolist()}]}
    actual = baseline.embed(*baseline.prepare([request]))
    assert compute_cosines(actual, run_graph(bundle.directory, [sequence]).pooled).min() >= 0.99999
