"""Notices and output files."""

import sys
from pathlib import Path

from latechunk.errors import LatechunkError
from latechunk.utils.terminal import sanitize_line


def print_notice(message: str) -> None:
    """Print `message` on stderr without corrupting a progress bar."""
    from tqdm import tqdm

    tqdm.write(f"latechunk: {sanitize_line(message)}", sys.stderr)


def validate_output_files(*paths: Path | None) -> None:
    """Reject unusable `paths` before a run, which can take hours."""
    for path in filter(None, paths):
        if path.is_dir() or not path.parent.is_dir():
            raise LatechunkError(
                f"cannot write {path}: it is a directory, or its parent directory does not exist"
            )
