"""Index a directory of text files with LangChain, and print the passage that answers a question.

pip install '.[cpu,langchain]' langchain-text-splitters
python examples/langchain_retrieval.py BUNDLE DIRECTORY QUESTION
"""

import sys
from pathlib import Path

from langchain_core.documents import Document
from langchain_core.vectorstores import InMemoryVectorStore
from langchain_text_splitters import RecursiveCharacterTextSplitter

from latechunk import Embedder
from latechunk.integrations.langchain import LatechunkEmbeddings


def load_chunks(directory: Path) -> list[Document]:
    documents = [
        Document(path.read_text("utf-8-sig"), metadata={"source": path.name})
        for path in sorted(directory.glob("*.txt"))
    ]
    splitter = RecursiveCharacterTextSplitter(chunk_size=200, chunk_overlap=0)
    return splitter.split_documents(documents)


def retrieve_passage(model: Embedder, directory: Path, question: str) -> str:
    # The default model's window is small, and the answer depends on a document's first paragraph.
    embeddings = LatechunkEmbeddings(model, window=model.info.long_window)
    store = InMemoryVectorStore(embeddings)
    embeddings.add_documents(store, load_chunks(directory))
    [passage] = store.similarity_search(question, k=1)
    return f"{passage.metadata['source']}: {passage.page_content}"


if __name__ == "__main__":
    bundle, directory, question = sys.argv[1:]
    with Embedder(bundle) as embedder:
        print(retrieve_passage(embedder, Path(directory), question))
