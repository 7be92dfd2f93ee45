import re

import pytest

from latechunk_bench import corpus


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("kind", "line_count"), [("throughput", 2), ("growth", 6), ("search", 4), ("ranking", 1)]
)
def test_corpus_benchmark_reports_each_figure(models, tmp_path, monkeypatch, kind, line_count):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    lines = list(
        getattr(corpus, f"measure_{kind}")(models.get_bundle("tiny", "float"), tmp_path, 0.0005)
    )
    assert len(lines) == line_count
    assert all(re.search(r"\d(%| s| MB)", line) for line in lines)
