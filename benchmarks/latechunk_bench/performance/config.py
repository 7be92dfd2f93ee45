"""The configuration of `latechunk bench`. `--help` imports this module, so it needs no numpy."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import partial
from pathlib import Path
from typing import Annotated

from latechunk.errors import LatechunkError
from latechunk.utils.options import (
    CHECKPOINT,
    DEVICES,
    SERVER_MODEL,
    THREADS,
    TOKEN_BUDGET,
    VLLM_PYTHON,
    Option,
    parse_positive_float,
    parse_positive_int,
)

BASELINE_NAMES = (
    "transformers-fp32",
    "transformers-bf16",
    "torch-int8",
    "sentence-transformers",
    "optimum-fp32",
    "optimum-int8",
    "vllm",
    "vllm-bf16",
    "vllm-fp8",
)

URL_KEY_VARIABLE = "LATECHUNK_BENCH_URL_KEY"

_EndpointOption = partial(Option, group="HTTP endpoint")
_WorkloadOption = partial(Option, group="Workloads")
_PeerOption = partial(Option, group="Peers")
_LoadOption = partial(Option, group="Load", parse=parse_positive_float)
_MeasurementOption = partial(Option, group="Additional measurements")


@dataclass(frozen=True, kw_only=True)
class BenchmarkConfig:
    """The parameters of a benchmark run. `bundle` is None if only `server` or `url` is measured."""

    bundle: Path | None
    server: Annotated[
        str | None,
        Option("Measure this running server instead.", "HOST:PORT", exclusive_group="server"),
    ] = None
    server_model: Annotated[str | None, SERVER_MODEL] = None
    triton: Annotated[
        bool, Option("Also start Triton and measure it.", exclusive_group="server")
    ] = False
    url: Annotated[
        str | None,
        _EndpointOption(
            "Measure this OpenAI-compatible or TEI endpoint, alone or beside a BUNDLE or --server. "
            f"Its API key is read from {URL_KEY_VARIABLE}.",
            "URL",
        ),
    ] = None
    url_model: Annotated[
        str | None,
        _EndpointOption(
            "The model of an OpenAI request. Default: the endpoint's only one.", "NAME"
        ),
    ] = None
    url_batch_size: Annotated[
        int | None,
        _EndpointOption(
            "The maximum texts per request. Default: TEI's max_client_batch_size, or 32.",
            parse=parse_positive_int,
        ),
    ] = None
    workloads: Annotated[
        Sequence[str] | None,
        _WorkloadOption(
            "query, short (256 documents), mixed (16 longer documents), a document's token count, "
            "or COUNTxTOKENS for several documents per request. Default: the first three, and "
            "lengths from 16 to the window.",
            "NAME",
        ),
    ] = None
    text: Annotated[
        Sequence[Path] | None, _WorkloadOption("Input files for the workload `files`.", "PATH")
    ] = None
    repeats: Annotated[
        int, _WorkloadOption("Timed runs per workload.", parse=parse_positive_int)
    ] = 3
    devices: Annotated[Sequence[str] | None, DEVICES] = None
    threads: Annotated[int, THREADS]
    token_budget: Annotated[int | None, TOKEN_BUDGET] = None
    peers: Annotated[
        Sequence[str] | None,
        _PeerOption(
            "The baselines to measure. Without a value: all that support the model.",
            "NAME",
            choices=BASELINE_NAMES,
            allow_empty=True,
        ),
    ] = None
    checkpoint: Annotated[str | None, replace(CHECKPOINT, group="Peers")] = None
    optimum_python: Annotated[
        Path | None, _PeerOption("The interpreter of an environment with optimum-onnx.", "PYTHON")
    ] = None
    vllm_python: Annotated[Path | None, VLLM_PYTHON] = None
    patience: Annotated[
        float,
        _PeerOption(
            "Stop repeating a baseline after this time on one workload.",
            "SECONDS",
            parse_positive_float,
        ),
    ] = 120
    concurrency: Annotated[
        Sequence[int],
        _LoadOption(
            "Closed-loop client counts. Without a value, the closed loop is skipped.",
            parse=parse_positive_int,
            allow_empty=True,
        ),
    ] = (1, 4, 16)
    rate: Annotated[
        Sequence[float], _LoadOption("Open-loop arrival rates, in requests per second.")
    ] = ()
    p99: Annotated[
        float | None, _LoadOption("Find the highest arrival rate within this p99 latency.", "MS")
    ] = None
    load_with: Annotated[str, _LoadOption("The workload of the load tests.", "NAME", parse=str)] = (
        "query"
    )
    seconds: Annotated[float, _LoadOption("The duration of each load level.")] = 5
    corpus_tokens: Annotated[
        float | None, _LoadOption("Estimate the replica count for this many tokens.", "N")
    ] = None
    hours: Annotated[float, _LoadOption("The time limit for embedding --corpus-tokens.")] = 24
    profile: Annotated[bool, _MeasurementOption("Measure the time per operator category.")] = False
    serving: Annotated[
        float | None,
        _MeasurementOption(
            "Measure a server with small requests, with queries behind documents, and under "
            "overload for SECONDS (120 if omitted).",
            "[SECONDS]",
            parse_positive_float,
            implicit_value="120",
        ),
    ] = None
    overheads: Annotated[
        bool, _MeasurementOption("Measure startup time and the time outside the graph.")
    ] = False
    soak: Annotated[
        int | None,
        _MeasurementOption(
            "Measure memory over N documents of random lengths.", "N", parse_positive_int
        ),
    ] = None

    def __post_init__(self) -> None:
        needs_bundle = self.peers is not None or self.profile or self.overheads or self.soak
        if needs_bundle and not self.bundle:
            raise LatechunkError("--peers, --profile, --overheads and --soak need a BUNDLE")
        if (self.url_model or self.url_batch_size) and not self.url:
            raise LatechunkError("--url-model and --url-batch-size need --url")
        if self.server_model is not None and not self.server:
            raise LatechunkError("--server-model needs --server")
        if self.serving and not (self.server or self.triton):
            raise LatechunkError("--serving needs --triton or --server")
        if self.load_with == "files" and not self.text:
            raise LatechunkError("--load-with files needs --text")
        if self.corpus_tokens and not self.text and self.workloads == ["query"]:
            raise LatechunkError("--corpus-tokens needs a workload of documents")

    def format_command(self) -> str:
        """Return the command line that reproduces this configuration."""
        tokens = ["latechunk", "bench", *([str(self.bundle)] if self.bundle else [])]
        for field in fields(self):
            value = getattr(self, field.name)
            if field.name == "bundle" or value == field.default:
                continue
            tokens.append("--" + field.name.replace("_", "-"))
            if value is not True:
                values = value if isinstance(value, list | tuple) else [value]
                tokens += (f"{x:.15g}" if isinstance(x, float) else str(x) for x in values)
        return shlex.join(tokens)
