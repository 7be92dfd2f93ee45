import pytest

from latechunk import LatechunkError
from latechunk.utils.atomic_write import list_files, write_atomically


def write_result(directory, content, error=None):
    with write_atomically(directory, lambda _: {"result"}) as staging_directory:
        (staging_directory / "result").write_text(content)
        if error:
            raise error


@pytest.mark.parametrize("error", [KeyboardInterrupt(), OSError(28, "No space left on device")])
def test_failed_write_keeps_previous_output(tmp_path, error):
    write_result(tmp_path / "out", "first")
    write_result(tmp_path / "out", "second")
    with pytest.raises((KeyboardInterrupt, LatechunkError)):
        write_result(tmp_path / "out", "third", error)
    assert list_files(tmp_path) == ["out/result"]
    assert (tmp_path / "out/result").read_text() == "second"


def test_write_never_replaces_unrelated_files(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(LatechunkError, match=r"contains notes\.txt, which would be lost"):
        write_result(tmp_path, "new")
    with pytest.raises(LatechunkError, match="is a file"):
        write_result(tmp_path / "notes.txt", "new")
    assert list_files(tmp_path) == ["notes.txt"]


def test_write_rejects_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(LatechunkError, match="choose a subdirectory"):
        write_result(tmp_path, "new")


def test_concurrent_writer_is_rejected_without_side_effects(tmp_path):
    with write_atomically(tmp_path / "out", lambda _: set()) as staging_directory:
        (staging_directory / "result").write_text("first")
        with pytest.raises(LatechunkError, match="another process is writing"):
            write_result(tmp_path / "out", "second")
    assert (tmp_path / "out/result").read_text() == "first"


def test_write_restores_backup_of_killed_writer(tmp_path):
    (tmp_path / ".out.partial/old").mkdir(parents=True)
    (tmp_path / ".out.partial/old/result").write_text("earlier")
    with write_atomically(tmp_path / "out", lambda _: {"result"}):
        assert (tmp_path / "out/result").read_text() == "earlier"
