"""Progress output on a terminal and in a file."""

import re
import sys
import threading

import pytest

from latechunk.utils import progress
from latechunk.utils.progress import track_progress
from latechunk_cli.output import print_notice
from support import ROOT, wait_until


@pytest.fixture
def first_line_is_due(monkeypatch):
    monkeypatch.setattr(progress, "FIRST_LINE_SECONDS", 0)
    monkeypatch.setattr(progress._LineProgress, "next_line_time", 0.0)


@pytest.fixture
def wait_for_line(capsys, first_line_is_due):
    def wait_for_line():
        outputs = []
        wait_until(lambda: outputs.append(capsys.readouterr().err) or outputs[-1])
        return outputs[-1]

    return wait_for_line


def test_redirected_progress_prints_during_a_step_and_at_the_end(wait_for_line, capsys):
    steps = track_progress(range(4), "Reading\x1b", unit="layer")
    assert re.fullmatch(r"Reading\ufffd: 0% 0/4 \[.*layer/s\]\n", wait_for_line())
    for _ in steps:
        print_notice("skipped")
    assert re.fullmatch(
        r"(latechunk: skipped\n){4}Reading\ufffd: 100% 4/4 \[.*layer/s\]\n", capsys.readouterr().err
    )


@pytest.mark.parametrize(
    ("options", "pattern"),
    [
        ({}, r"Embedding: 0it \[.*\]"),
        ({"total": 8, "bar_format": "{l_bar}{bar}| {remaining} left"}, r"Embedding: 0% \? left"),
    ],
)
def test_redirected_progress_has_no_bar(wait_for_line, options, pattern):
    with track_progress(None, "Embedding", **options):
        assert re.fullmatch(pattern + "\n", wait_for_line())


def test_consecutive_phases_share_one_interval(wait_for_line, capsys):
    threads = set(threading.enumerate())
    with track_progress(None, "First"):
        wait_for_line()
    assert list(track_progress(range(3), "Second")) == [0, 1, 2]
    wait_until(lambda: not any("_print" in t.name for t in set(threading.enumerate()) - threads))
    assert "Second" not in capsys.readouterr().err


def test_terminal_gets_a_bar_unless_disabled(capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    list(track_progress(range(2), "Hidden", enabled=False))
    assert capsys.readouterr().err == ""
    list(track_progress(range(2), "Shown"))
    assert "\rShown: 100%|" in capsys.readouterr().err


def test_only_the_helper_creates_progress_bars():
    paths = (
        path for root in ("runtime", "export", "benchmarks") for path in (ROOT / root).rglob("*.py")
    )
    assert [path for path in paths if re.search(r"\btqdm\(", path.read_text())] == []
