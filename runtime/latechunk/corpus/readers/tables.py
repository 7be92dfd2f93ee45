"""The reader of each table format."""

from collections.abc import Callable, Iterator
from itertools import chain

import pyarrow.parquet as pq

from latechunk.corpus.readers.csv_reader import read_csv_rows
from latechunk.corpus.readers.json_reader import read_json_rows
from latechunk.corpus.readers.table_rows import (
    ReaderConfig,
    TableRow,
    resolve_columns,
    resolve_metadata_columns,
)
from latechunk.corpus.storage.shard import HEADER_KEY
from latechunk.errors import LatechunkError
from latechunk.io.files import InputFile

__all__ = ["READERS", "ReaderConfig"]

_PARQUET_BATCH_ROWS = 64


def _read_parquet_rows(file: InputFile, config: ReaderConfig) -> Iterator[TableRow]:
    with file.open(allow_markup=True) as (_, raw_stream):
        table = pq.ParquetFile(
            raw_stream, buffer_size=2**20, pre_buffer=False, page_checksum_verification=True
        )
        if HEADER_KEY in (table.schema_arrow.metadata or {}):
            raise LatechunkError(
                f"{file.name} is a shard of an index, not an input file: to embed an index "
                "again, give its local directory as the only path"
            )
        names = table.schema_arrow.names
        try:
            selected = [
                *resolve_columns(names, config),
                *resolve_metadata_columns(names, config, is_header=True).values(),
            ]
        except LatechunkError as error:
            raise LatechunkError(f"{file.name} {error}") from None
        types = {name: table.schema_arrow.field(name).type for name in selected if name}
        batches = table.iter_batches(_PARQUET_BATCH_ROWS, columns=list(types), use_threads=False)
        rows = chain.from_iterable(batch.to_pylist() for batch in batches)
        for row_number, fields in enumerate(rows, 1):
            position = file.size * row_number // table.metadata.num_rows
            yield TableRow(f"{file.name}, row {row_number}", fields, position, types)


READERS: dict[str, Callable[[InputFile, ReaderConfig], Iterator[TableRow]]] = {
    "jsonl": read_json_rows,
    "csv": read_csv_rows,
    "parquet": _read_parquet_rows,
}
