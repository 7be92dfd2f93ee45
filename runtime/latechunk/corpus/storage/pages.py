"""The page number of each chunk of a PDF.

Form feeds separate the pages in its text, so the numbers can be recomputed after any chunking. In
a job, a document's value of `PAGE_COLUMN` only says that it has pages.
"""

from collections.abc import Iterable, Iterator

import pyarrow as pa

from latechunk.corpus.storage.metadata import PAGE_COLUMN, MetadataValue

PAGED_METADATA = {PAGE_COLUMN: MetadataValue(1, pa.int32())}


def number_pages(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """Set `PAGE_COLUMN`, where it is not null, to the page of a chunk's first visible character."""
    page_number = 1
    for batch in batches:
        numbers: list[int | None] = []
        for chunk, text, flag in zip(
            *batch.select(["chunk", "text", PAGE_COLUMN]).to_pydict().values(), strict=True
        ):
            if not chunk:
                page_number = 1
            leading_count = text.count("\f", 0, len(text) - len(text.lstrip()))
            numbers.append(None if flag is None else page_number + leading_count)
            page_number += text.count("\f")
        position = batch.schema.get_field_index(PAGE_COLUMN)
        yield batch.set_column(position, PAGE_COLUMN, pa.array(numbers, pa.int32()))
