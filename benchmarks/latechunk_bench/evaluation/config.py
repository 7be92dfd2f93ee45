"""The configuration of `latechunk eval`. `--help` imports this module, so it needs no numpy."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated

from latechunk.core.literals import ChunkSize, Dtype
from latechunk.errors import LatechunkError
from latechunk.utils.options import (
    CHUNK_SIZE,
    DEVICES,
    DIMENSIONS,
    DTYPE,
    DTYPES,
    HTML_REPORT,
    JSON_REPORT,
    MODEL,
    SEED,
    SERVER,
    SERVER_MODEL,
    THREADS,
    TOKEN_BUDGET,
    WINDOW,
    Option,
    parse_chunk_size,
    parse_positive_float,
    parse_positive_int,
)

_MIN_HAYSTACK_TOKENS = 64
_NEEDLE_FORMS = ("plain", "inverted", "literal")
_NEEDLE_CONDITIONS = ("contextual", "independent", "whole")
_RETRIEVAL_CONDITIONS = (*_NEEDLE_CONDITIONS, "blended", "bm25")

_CountOption = partial(Option, parse=parse_positive_int)
_SweepOption = partial(Option, group="Sweeps")
_BaselineOption = partial(Option, group="Comparison")


@dataclass(frozen=True, kw_only=True)
class EvaluationConfig:
    """The models and output files of any evaluation."""

    model: Annotated[str | None, MODEL] = None
    server: Annotated[str | None, SERVER] = None
    server_model: Annotated[str | None, SERVER_MODEL] = None
    query_model: Annotated[
        str | None, Option("A bundle with separate weights for queries.", "BUNDLE")
    ] = None
    devices: Annotated[Sequence[str] | None, DEVICES] = None
    threads: Annotated[int | None, THREADS] = None
    token_budget: Annotated[int | None, TOKEN_BUDGET] = None
    window: Annotated[int | None, WINDOW] = None
    cache: Annotated[
        Path | None, Option("Cache a bundle's vectors in this file for later runs.", "FILE")
    ] = None
    json: Annotated[Path | None, JSON_REPORT] = None
    html: Annotated[Path | None, HTML_REPORT] = None


@dataclass(frozen=True, kw_only=True)
class RetrievalConfig(EvaluationConfig):
    """The parameters of `eval retrieval`. An empty sweep selects its default values."""

    dataset: str
    split: Annotated[
        str | None,
        Option("The split of a BEIR or ConTEB directory. Default: test, or the only split."),
    ] = None
    k: Annotated[Sequence[int], _CountOption("The rank cutoffs for recall.")] = (1, 10)
    conditions: Annotated[
        Sequence[str], Option("The retrieval methods.", choices=_RETRIEVAL_CONDITIONS)
    ] = _RETRIEVAL_CONDITIONS
    dimensions: Annotated[int | None, DIMENSIONS] = None
    dtype: Annotated[Dtype, DTYPE] = "float32"
    chunk_size: Annotated[ChunkSize | None, CHUNK_SIZE] = None
    sweep_storage: Annotated[
        bool, _SweepOption("Evaluate every embedding dimension with every dtype.")
    ] = False
    sweep_chunk_size: Annotated[
        Sequence[ChunkSize] | None,
        _SweepOption(
            "Evaluate these chunk sizes. Without a value: sentence 64 128 256 512.",
            "SIZE",
            parse_chunk_size,
            allow_empty=True,
        ),
    ] = None
    sweep_window: Annotated[
        Sequence[int] | None,
        _SweepOption(
            "Evaluate these windows. Without a value: 128, 512, ... up to the bundle's maximum.",
            parse=parse_positive_int,
            allow_empty=True,
        ),
    ] = None
    baseline: Annotated[
        str | None,
        _BaselineOption("The model to compare with.", "BUNDLE|MODEL", exclusive_group="baseline"),
    ] = None
    baseline_server: Annotated[
        str | None,
        _BaselineOption("The server to compare with.", "HOST:PORT", exclusive_group="baseline"),
    ] = None
    baseline_server_model: Annotated[
        str | None, _BaselineOption("The baseline's --server-model.", "NAME")
    ] = None
    baseline_dimensions: Annotated[
        int | None,
        _BaselineOption("The baseline's --dimensions. Default: all.", parse=parse_positive_int),
    ] = None
    baseline_dtype: Annotated[
        Dtype | None, _BaselineOption("The baseline's --dtype. Default: float32.", choices=DTYPES)
    ] = None
    baseline_window: Annotated[
        int | None,
        _BaselineOption(
            "The baseline's --window. Default: its bundle's.", parse=parse_positive_int
        ),
    ] = None
    baseline_chunk_size: Annotated[
        ChunkSize | None,
        _BaselineOption(
            "The baseline's --chunk-size. Default: sentence.", "SIZE", parse_chunk_size
        ),
    ] = None
    max_drop: Annotated[
        float | None,
        _BaselineOption(
            "Exit with status 1 unless the confidence interval of nDCG@10 excludes a larger drop "
            "from the baseline.",
            "POINTS",
            parse_positive_float,
        ),
    ] = None

    @property
    def has_baseline(self) -> bool:
        return bool(self.baseline or self.baseline_server)

    def __post_init__(self) -> None:
        for flag, value in {
            "--max-drop": self.max_drop,
            "--baseline-dimensions": self.baseline_dimensions,
            "--baseline-window": self.baseline_window,
            "--baseline-chunk-size": self.baseline_chunk_size,
            "--baseline-dtype": self.baseline_dtype,
        }.items():
            if value and not self.has_baseline:
                raise LatechunkError(f"{flag} needs --baseline or --baseline-server")
        if self.baseline_server_model and not self.baseline_server:
            raise LatechunkError("--baseline-server-model needs --baseline-server")
        if self.has_baseline and self.conditions[0] == "bm25":
            raise LatechunkError(
                "a baseline is compared under the first of --conditions, and bm25 uses no model"
            )


@dataclass(frozen=True, kw_only=True)
class NeedleConfig(EvaluationConfig):
    """The parameters of `eval needle`."""

    text: Annotated[
        Sequence[Path] | None,
        Option("Source files for the haystacks. Default: built-in text.", "PATH"),
    ] = None
    lengths: Annotated[Sequence[int], _CountOption("The haystack lengths in tokens.")] = tuple(
        2**power for power in range(7, 14)
    )
    positions: Annotated[int, _CountOption("The needle positions per haystack.")] = 10
    needles: Annotated[int | None, _CountOption("The needle count. Default: all 21.")] = None
    forms: Annotated[
        Sequence[str], Option("The phrasings of each needle.", choices=_NEEDLE_FORMS)
    ] = _NEEDLE_FORMS
    conditions: Annotated[
        Sequence[str], Option("The retrieval methods.", choices=_NEEDLE_CONDITIONS)
    ] = _NEEDLE_CONDITIONS
    seed: Annotated[int, SEED] = 0

    def __post_init__(self) -> None:
        if min(self.lengths) < _MIN_HAYSTACK_TOKENS:
            raise LatechunkError(
                f"--lengths {min(self.lengths)}: a haystack needs at least "
                f"{_MIN_HAYSTACK_TOKENS} tokens"
            )
