"""The roofline's operation and byte counts."""

import pytest

from latechunk.bundle.manifest import Manifest
from latechunk_bench.performance.roofline import compute_roofline_seconds


def test_roofline_counts_matmuls_attention_and_weight_read(models):
    manifest = Manifest.read(models.get_bundle("modernbert-tiny", "int8"))
    weight_count = 4 * (4 * 128 * 128 + 3 * 128 * 192)
    sliding_window_pairs = sum(abs(i - j) <= 64 for i in range(300) for j in range(300))
    attention = 4 * 128 * (2 * 300 * 300 + 2 * sliding_window_pairs)
    rates = {"int8": 7.0, "float": 3.0, "read": 1.0}
    expected = 2 * weight_count * 300 / 7 + attention / 3
    assert compute_roofline_seconds(manifest, [300], rates) == pytest.approx(expected)
    assert compute_roofline_seconds(manifest, [1], rates) == weight_count
    assert (
        Manifest.read(models.get_bundle("modernbert-tiny", "float")).cost_model
        == manifest.cost_model
    )
