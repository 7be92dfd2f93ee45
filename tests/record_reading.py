"""Write an input file, and read it as `embed` does."""

from pathlib import Path

from latechunk.corpus.readers.records import read_records
from latechunk.corpus.readers.table_rows import ReaderConfig
from latechunk.errors import LatechunkError
from latechunk.io.files import find_files


def read_documents(name, content, **options):
    """Write `content` to the file `name`. Return its documents by name, and the error messages."""
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    [file] = find_files([name], []).files
    results = list(read_records(file, ReaderConfig(**options)))
    errors = [str(result) for result in results if isinstance(result, LatechunkError)]
    return {r.name: r.content for r in results if not isinstance(r, LatechunkError)}, errors
