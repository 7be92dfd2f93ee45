"""Index a directory of text files with LlamaIndex, and print the passage that answers a question.

pip install '.[cpu,llama-index]'
python examples/llama_index_retrieval.py BUNDLE DIRECTORY QUESTION
"""

import re
import sys
from pathlib import Path

from llama_index.core import SimpleDirectoryReader, VectorStoreIndex
from llama_index.core.node_parser import SentenceWindowNodeParser

from latechunk import Embedder
from latechunk.integrations.llama_index import LatechunkEmbedding


def split_paragraphs(text: str) -> list[str]:
    return re.split(r"\n\s*\n", text.strip())


def retrieve_passage(model: Embedder, directory: Path, question: str) -> str:
    # The default model's window is small, and the answer depends on a document's first paragraph.
    embed_model = LatechunkEmbedding(model, window=model.info.long_window)
    splitter = SentenceWindowNodeParser.from_defaults(sentence_splitter=split_paragraphs)
    index = VectorStoreIndex.from_documents(
        SimpleDirectoryReader(directory, required_exts=[".txt"], encoding="utf-8-sig").load_data(),
        transformations=[splitter, embed_model],  # embeds the nodes, in context
        embed_model=embed_model,  # embeds the queries
    )
    [passage] = index.as_retriever(similarity_top_k=1).retrieve(question)
    return f"{passage.metadata['file_name']}: {passage.text.strip()}"


if __name__ == "__main__":
    bundle, directory, question = sys.argv[1:]
    with Embedder(bundle) as embedder:
        print(retrieve_passage(embedder, Path(directory), question))
