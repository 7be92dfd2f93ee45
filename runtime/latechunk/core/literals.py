"""Types of parameters. The command line imports them for `--help`, so they need no numpy."""

from typing import Literal

ChunkSize = int | Literal["sentence", "paragraph"]

Dtype = Literal["float32", "int8", "binary"]
