"""`latechunk delete`."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Annotated

from latechunk.utils.options import (
    Option,
)
from latechunk.utils.terminal import sanitize_line

_RepeatableOption = partial(Option, accumulate=True, single_value=True)


def delete_documents(
    index: Annotated[Path, Option("The index directory.", "INDEX")],
    names: Annotated[
        Sequence[str], Option("Document names, as `search` prints them.", "DOCUMENT")
    ] = (),
    /,
    *,
    source: Annotated[
        Sequence[str],
        _RepeatableOption("Select the documents from this file, directory or URL.", "PATH"),
    ] = (),
    id_prefix: Annotated[
        Sequence[str], _RepeatableOption("Select the documents whose name has this prefix.", "TEXT")
    ] = (),
    no_source: Annotated[bool, Option("Select the documents without a recorded source.")] = False,
) -> None:
    """Delete documents from an index by name, source or id prefix."""
    from latechunk.corpus import deletion

    deleted = deletion.delete_documents(
        index, deletion.Selection(names, source, id_prefix, no_source)
    )
    print(sanitize_line(f"Deleted {deleted.count:,} documents: {deleted.format_names()}"))
