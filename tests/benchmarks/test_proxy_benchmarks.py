"""Smoke tests of the proxy benchmarks. No speed is asserted."""

import re

import pytest

from latechunk_bench.proxy import main


@pytest.mark.parametrize(
    ("kind", "expected_lines"),
    [
        ("overhead", ["A lone query: ", "Workload 2048: ", "Workload short: "]),
        ("capacity", [r"Single queries .* echo [1-9]"] * 3 + [r"Workload .*: [1-9]"] * 3),
    ],
)
def test_proxy_benchmark_reports_each_figure(models, capsys, kind, expected_lines):
    main([kind, str(models.get_bundle("modernbert-tiny", "int8")), "--rounds=1", "--seconds=0.05"])
    for pattern, line in zip(expected_lines, capsys.readouterr().out.splitlines(), strict=True):
        assert re.match(pattern, line)
