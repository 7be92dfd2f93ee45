"""Write a directory atomically: readers never see a partial result."""

import fcntl
import os
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from latechunk.errors import LatechunkError


@contextmanager
def write_atomically(
    destination: Path, list_replaceable: Callable[[Path], set[str]]
) -> Iterator[Path]:
    """Yield an empty staging directory, and rename it to `destination` if the block succeeds.

    Args:
        destination: The output directory.
        list_replaceable: Returns the files of a previous output in a directory. A `destination`
            that contains any other file is rejected, so that no user data is lost.
    """
    require_local_path(destination)
    destination = destination.resolve()
    workspace = get_workspace_path(destination)
    staging_directory, backup_directory = workspace / "new", workspace / "old"
    try:
        workspace.mkdir(parents=True, exist_ok=True)
        with acquire_lock(workspace / "lock", destination):
            try:
                # A killed writer may have left both directories.
                _restore_backup(backup_directory, destination)
                shutil.rmtree(staging_directory, ignore_errors=True)
                _validate_destination(destination, list_replaceable)
                staging_directory.mkdir()
                yield staging_directory
                for name in list_files(staging_directory):
                    fsync_path(staging_directory / name)
                _validate_destination(destination, list_replaceable)
                if destination.exists():
                    shutil.rmtree(backup_directory, ignore_errors=True)
                    destination.rename(backup_directory)
                staging_directory.rename(destination)
            finally:
                _restore_backup(backup_directory, destination)
                shutil.rmtree(workspace)
    except OSError as error:
        raise LatechunkError(f"could not write {destination}: {error}") from error


def require_local_path(path: Path) -> None:
    """Reject a `path` that is a URL, which would become a local directory such as `s3:`."""
    if match := re.match(r"(?:\w+::)*([A-Za-z][\w+.-]*):(?:/|$)", str(path)):
        raise LatechunkError(
            f"{match[1]}:// URLs are not supported for this path: use a local or mounted "
            "file system"
        )


def get_workspace_path(destination: Path) -> Path:
    """Return the directory for incomplete files: a sibling of `destination`.

    An atomic rename requires both to be on the same file system.
    """
    if destination.is_mount() or destination == Path.cwd():
        raise LatechunkError(
            f"output directory {destination} is a mount point or the working directory: "
            "choose a subdirectory"
        )
    return destination.with_name(f".{destination.name}.partial")


@contextmanager
def acquire_lock(lock_path: Path, destination: Path) -> Iterator[None]:
    """Lock `lock_path` exclusively, or raise an error that names `destination`.

    The kernel releases the lock when the process exits.
    """
    with lock_path.open("a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # The previous holder may have unlinked the file between `open` and `flock`.
            is_locked = os.path.samestat(os.fstat(file.fileno()), lock_path.stat())
        except (BlockingIOError, FileNotFoundError):
            is_locked = False
        if not is_locked:
            raise LatechunkError(f"another process is writing {destination}")
        yield


def fsync_path(path: Path) -> None:
    """Flush the file or directory at `path` to disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def list_files(directory: Path) -> list[str]:
    """Return the sorted relative paths of all files and symlinks under `directory`."""
    return sorted(_iter_files(directory))


def _iter_files(directory: Path) -> Iterator[str]:
    paths = (path for path in directory.rglob("*") if path.is_symlink() or not path.is_dir())
    return (path.relative_to(directory).as_posix() for path in paths)


def _restore_backup(backup_directory: Path, destination: Path) -> None:
    if backup_directory.exists() and not destination.exists():
        backup_directory.rename(destination)


def _validate_destination(destination: Path, list_replaceable: Callable[[Path], set[str]]) -> None:
    if destination.is_file():
        raise LatechunkError(f"{destination} is a file: choose a directory")
    replaceable_names = list_replaceable(destination)
    for name in _iter_files(destination):
        if name not in replaceable_names:
            raise LatechunkError(
                f"{destination} contains {name}, which would be lost: choose another directory"
            )
