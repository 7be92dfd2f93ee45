"""A CRC-32 of a whole Parquet file, stored in its own footer.

Parquet's page checksums cover neither page headers nor the footer, which lists the documents.
"""

import mmap
import zlib
from pathlib import Path
from typing import BinaryIO

CHECKSUM_KEY = b"latechunk.crc32"

_MARKER = b"\x01crc32="  # JSON escapes the control character, so no later metadata holds it
_DIGIT_COUNT = 8
_BLOCK_BYTES = 2**20

CHECKSUM_PLACEHOLDER = _MARKER + b"0" * _DIGIT_COUNT


def write_checksum(path: Path) -> None:
    """Replace the digits of `CHECKSUM_PLACEHOLDER` in the file's footer."""
    with path.open("r+b") as file:
        offset = _find_digits(file)
        digits = _compute_digits(file, offset)
        file.seek(offset)
        file.write(digits)


def has_valid_checksum(file: BinaryIO) -> bool:
    offset = _find_digits(file)
    file.seek(offset)
    return file.read(_DIGIT_COUNT) == _compute_digits(file, offset)


def _find_digits(file: BinaryIO) -> int:
    with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return content.rfind(_MARKER) + len(_MARKER)


def _compute_digits(file: BinaryIO, offset: int) -> bytes:
    """Return the checksum of all bytes but the digits at `offset`."""
    checksum = 0
    file.seek(0)
    for start in range(0, offset, _BLOCK_BYTES):
        checksum = zlib.crc32(file.read(min(_BLOCK_BYTES, offset - start)), checksum)
    file.seek(offset + _DIGIT_COUNT)
    return b"%08x" % zlib.crc32(file.read(), checksum)
