"""`latechunk embed`."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Annotated, Literal, cast

from latechunk.core.literals import ChunkSize, Dtype
from latechunk.errors import LatechunkError, require_extra
from latechunk.utils.options import (
    CHUNK_SIZE,
    DEVICES,
    DIMENSIONS,
    DTYPE,
    MODEL,
    SERVER,
    SERVER_MODEL,
    THREADS,
    TOKEN_BUDGET,
    WINDOW,
    Option,
)
from latechunk.utils.terminal import sanitize_line
from latechunk_cli.models import open_model, resolve_bundle, validate_server_model
from latechunk_cli.output import print_notice

_InputOption = partial(Option, group="Input")
_UpdateOption = partial(Option, group="Updating")


def embed_corpus(
    paths: Annotated[
        Sequence[str], Option("Files, directories, globs, URLs, - for stdin, or an index.", "PATH")
    ],
    /,
    *,
    output: Annotated[Path, Option("The index directory.", "INDEX", short_flag="-o")],
    model: Annotated[str | None, MODEL] = None,
    server: Annotated[str | None, SERVER] = None,
    server_model: Annotated[str | None, SERVER_MODEL] = None,
    ray: Annotated[
        str | None, Option("Embed on this Ray cluster: HOST:PORT, auto or local.", "ADDRESS")
    ] = None,
    devices: Annotated[Sequence[str] | None, DEVICES] = None,
    threads: Annotated[int | None, THREADS] = None,
    token_budget: Annotated[int | None, TOKEN_BUDGET] = None,
    dimensions: Annotated[int | None, DIMENSIONS] = None,
    dtype: Annotated[Dtype, DTYPE] = "float32",
    window: Annotated[int | None, WINDOW] = None,
    chunk_size: Annotated[ChunkSize | None, CHUNK_SIZE] = None,
    format: Annotated[
        str | None,
        _InputOption(
            "The input format. Default: by file suffix, and jsonl for stdin.",
            choices=("text", "jsonl", "csv", "parquet", "html", "pdf", "docx"),
        ),
    ] = None,
    encoding: Annotated[
        str, _InputOption("The encoding of files without a byte-order mark.")
    ] = "utf-8",
    id_column: Annotated[
        str | None,
        _InputOption(
            "The column of ids. Default: id, or else the file name and row number.", "NAME"
        ),
    ] = None,
    text_column: Annotated[
        str, _InputOption("The column that contains a text or a list of chunks.", "NAME")
    ] = "text",
    metadata_columns: Annotated[
        Sequence[str],
        _InputOption("Columns to keep with each document, for filters.", "NAME", accumulate=True),
    ] = (),
    quoting: Annotated[
        str | None,
        _InputOption(
            "Whether quotes enclose CSV and TSV fields, for ambiguous rows.",
            choices=("standard", "none"),
        ),
    ] = None,
    skip_lines: Annotated[
        int | None, _InputOption("The line count above a CSV header. Default: detected.", "N")
    ] = None,
    id_prefix: Annotated[str, _UpdateOption("A prefix for each document's name.", "TEXT")] = "",
    replace: Annotated[
        bool, _UpdateOption("Replace documents that have the same name and another source.")
    ] = False,
    prune: Annotated[
        bool, _UpdateOption("Delete the documents that the input paths no longer contain.")
    ] = False,
) -> int:
    """Embed files into an index of Parquet files. Run it again to resume or update the index."""
    from latechunk.corpus.identity import UpdatePolicy
    from latechunk.corpus.readers.table_rows import ReaderConfig
    from latechunk.corpus.runner import CorpusConfig, CorpusRunner
    from latechunk.corpus.storage.shard import Origin

    validate_server_model(server, server_model)
    if ray and (server or devices):
        raise LatechunkError("--ray schedules its engines, so it takes no --server or --devices")
    if model and Path(model).is_dir():
        model = str(Path(model).resolve())  # `search` can run in another working directory
    config = CorpusConfig(
        output,
        Origin(model, server, server_model),
        ReaderConfig(
            format,
            encoding,
            id_column,
            text_column,
            cast(Literal["standard", "none"] | None, quoting),
            skip_lines,
            tuple(metadata_columns),
        ),
        UpdatePolicy(id_prefix, replace, prune),
        dimensions,
        dtype,
        window,
        chunk_size,
    )
    runner = CorpusRunner(paths, config, print_notice)
    if ray:
        with require_extra("cpu,ray"):  # before `resolve_bundle`, which can start an export
            import latechunk.corpus.ray_executor  # noqa: F401
        summary = runner.run_on_ray(ray, resolve_bundle(model), threads, token_budget)
    else:
        with open_model(
            model, server, devices, threads, token_budget, server_model=server_model
        ) as embedder:
            summary = runner.run_with_model(embedder)

    for line in summary.format_lines(str(output), prune):
        print(sanitize_line(line))
    if runner.listing.skipped:
        print(sanitize_line(runner.listing.describe_skipped()))
    return 1 if summary.skipped_count else 0
