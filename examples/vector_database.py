"""Load a float32 index into LanceDB, and run a query.

pip install lancedb
python examples/vector_database.py INDEX DATABASE QUESTION
"""

import sys
from typing import Any

import lancedb
import pyarrow.dataset

from latechunk import Embedder, Index


def main(index_directory: str, database: str, question: str) -> None:
    batches = pyarrow.dataset.dataset(index_directory).scanner().to_reader()  # a batch at a time
    table = lancedb.connect(database).create_table("chunks", batches, mode="overwrite")

    index = Index(index_directory)
    with Embedder(str(index.origin.model)) as model:  # the bundle that `embed --model` named
        [query] = model.embed_queries([question], dimensions=index.settings.dimensions)
    search: Any = table.search(query)
    for row in search.distance_type("cosine").limit(3).to_list():
        print(f"{1 - row['_distance']:.3f} {row['document']}: {row['text'].strip()}")


if __name__ == "__main__":
    main(*sys.argv[1:])
