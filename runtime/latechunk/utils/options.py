"""Command-line metadata for parameters and dataclass fields, independent of the CLI library."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any


@dataclass(frozen=True)
class Option:
    """`Annotated` metadata that exposes a parameter or a dataclass field on the command line.

    Args:
        help: The text for `--help`. A default other than None is appended to it.
        metavar: The name of the value in `--help`.
        parse: Converts one token, or raises ValueError. The default is the annotated type.
        choices: The valid values.
        group: The section of `--help`.
        exclusive_group: Options with the same `exclusive_group` cannot be combined.
        short_flag: An alias such as `-o`.
        allow_empty: Whether a sequence's flag is valid without values.
        accumulate: Whether a repeated flag extends the sequence instead of replacing it.
        single_value: Whether each occurrence of a sequence's flag takes exactly one value.
        implicit_value: The token to parse if the flag has no value.
    """

    help: str
    metavar: str | None = None
    parse: Callable[[str], Any] | None = None
    choices: Sequence[str] | None = None
    group: str | None = None
    exclusive_group: str | None = None
    short_flag: str | None = None
    allow_empty: bool = False
    accumulate: bool = False
    single_value: bool = False
    implicit_value: str | None = None


def parse_count(text: str) -> int:
    if (count := int(text)) < 0:
        raise ValueError(f"{count} is negative")
    return count


def parse_positive(parse: Callable[[str], float], text: str) -> float:
    if not 0 < (value := parse(text)) < math.inf:
        raise ValueError(f"{value} is not a finite number above 0")
    return value


parse_positive_int = partial(parse_positive, int)
parse_positive_float = partial(parse_positive, float)


def parse_chunk_size(text: str) -> float | str:
    return text if text in ("sentence", "paragraph") else parse_positive_int(text)


# The options that several commands share.

DEFAULT_MODEL = "nomic-ai/modernbert-embed-base"
DTYPES = ("float32", "int8", "binary")

MODEL = Option(
    f"A bundle, or a model to export once into the user's cache. Default: {DEFAULT_MODEL}.",
    "BUNDLE|MODEL",
    exclusive_group="model",
)
SERVER = Option("The gRPC address of a running server.", "HOST:PORT", exclusive_group="model")
SERVER_MODEL = Option("The model's name in the repository of --server. Default: latechunk.", "NAME")
CHECKPOINT = Option("The reference checkpoint. Default: the bundle's source.", "MODEL")
DEVICES = Option(
    "Run one engine per device: cpu, cuda:N or all. Default for a GPU bundle: every GPU in a "
    "server, otherwise the first GPU.",
    "DEVICE",
    group="Engine",
)
THREADS = Option(
    "The thread count. Default: the cores available to the process.",
    parse=parse_positive_int,
    group="Engine",
)
TOKEN_BUDGET = Option(
    "The maximum tokens per batch. Default: 1024 on a CPU, 16384 on a GPU.",
    parse=parse_positive_int,
    group="Engine",
)
DIMENSIONS = Option(
    "The embedding dimension, by Matryoshka truncation. Default: the full dimension.",
    parse=parse_positive_int,
    group="Vectors",
)
DTYPE = Option("The data type of the vectors.", choices=DTYPES, group="Vectors")
WINDOW = Option(
    "The maximum tokens per forward pass. Default: the bundle's window.",
    parse=parse_positive_int,
    group="Vectors",
)
CHUNK_SIZE = Option(
    "sentence, paragraph, or the maximum tokens per chunk. Default: sentence.",
    "SIZE",
    parse_chunk_size,
    group="Vectors",
)
SEED = Option("The random seed.")
JSON_REPORT = Option("Write the results as JSON.", "FILE", group="Output")
HTML_REPORT = Option("Write a self-contained HTML report with plots.", "FILE", group="Output")
VLLM_PYTHON = Option("The interpreter of an environment with vLLM 0.36.", "PYTHON", group="Peers")
