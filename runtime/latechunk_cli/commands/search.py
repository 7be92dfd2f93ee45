"""`latechunk search`."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from json import dumps, loads
from pathlib import Path
from typing import Annotated

from latechunk.errors import LatechunkError, Unauthenticated
from latechunk.utils.options import DEVICES, MODEL, SERVER, SERVER_MODEL, Option, parse_positive_int
from latechunk.utils.terminal import sanitize_line
from latechunk_cli.models import open_model
from latechunk_cli.output import print_notice

_MODEL = replace(MODEL, help="A bundle, or a model to export. Default: the index's model.")
_SERVER_MODEL = replace(
    SERVER_MODEL, help="The model's name on the server. Default: the index's, or else latechunk."
)


def _parse_condition(text: str) -> str:
    if "=" not in text:
        raise ValueError(f"{text!r} is not COLUMN=VALUE")
    return text


_WHERE = Option(
    "Search only documents with this metadata. Repeat it for other columns, or for alternatives.",
    "COLUMN=VALUE",
    parse=_parse_condition,
    accumulate=True,
    single_value=True,
)


def search_index(
    index_directory: Annotated[Path, Option("The index directory.", "INDEX")],
    query: Annotated[str, Option("The query text.", "QUERY")],
    /,
    *,
    k: Annotated[int, Option("The number of documents to return.", parse=parse_positive_int)] = 10,
    where: Annotated[Sequence[str], _WHERE] = (),
    json: Annotated[bool, Option("Print the results as JSON.")] = False,
    model: Annotated[str | None, _MODEL] = None,
    server: Annotated[str | None, SERVER] = None,
    server_model: Annotated[str | None, _SERVER_MODEL] = None,
    devices: Annotated[Sequence[str] | None, DEVICES] = None,
) -> None:
    """Print the top documents for a query, each with its best chunk and supporting chunks."""
    from latechunk.corpus.search import Index, StaleIndexWarning
    from latechunk.utils.serialization import to_stored

    conditions: dict[str, list[str]] = {}
    for column, _, value in (condition.partition("=") for condition in where):
        conditions.setdefault(column.lower(), []).append(value)
    index = Index(index_directory)
    uses_origin = not (model or server)
    if uses_origin:
        model, server = index.origin.model, index.origin.server
    if server and server_model is None:
        server_model = index.origin.server_model
    if model and Path(model).is_absolute() and not Path(model).is_dir():
        raise LatechunkError(f"there is no model at {model}: name one with --model or --server")
    if uses_origin and server:
        print_notice(f"sending the query to {server}, the server that made this index")
    try:
        with (
            open_model(
                model, server, devices, server_model=server_model, send_api_key=not uses_origin
            ) as embedder,
            warnings.catch_warnings(record=True) as notices,
        ):
            warnings.simplefilter("always", StaleIndexWarning)
            hits = index.search(embedder, query, k, where=conditions)
    except Unauthenticated as error:
        if uses_origin:
            raise Unauthenticated(
                f"{error}. The key is sent only to a server that you name: pass --server {server}"
            ) from error
        raise
    for notice in notices:
        print_notice(str(notice.message))
    if json:
        encoded = dumps([to_stored(hit) for hit in hits], default=str)
        print(dumps(loads(encoded, parse_constant=lambda _: None), indent=2))  # JSON has no NaN
        return
    for rank, hit in enumerate(hits, 1):
        print(f"{rank}. {sanitize_line(hit.document)}  {hit.score:.3f}")
        print(f"   > {_format_passage(hit.best.text, hit.best.page_number)}")
        for passage in hit.supporting:
            print(f"     {passage.score:.3f}  {_format_passage(passage.text, passage.page_number)}")
    if not hits:
        print("No document matches --where." if where else "The index is empty.")


def _format_passage(text: str, page_number: int | None) -> str:
    return sanitize_line(" ".join(text.split())) + (f" (page {page_number})" if page_number else "")
