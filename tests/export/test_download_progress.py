"""The Hub's progress output, which needs the real client."""

from latechunk_export.checkpoint import Checkpoint
from support import DEFAULT_MODEL


def test_hub_download_prints_no_bar_when_redirected(capsys):
    Checkpoint(DEFAULT_MODEL)
    assert "\r" not in capsys.readouterr().err
