"""Export the default model, start Triton, stream long documents to it, and run a query."""

import statistics
import time
from pathlib import Path

from latechunk import Client, Embedding
from latechunk.server.launcher.launcher import Server
from latechunk.utils.system import read_peak_rss
from latechunk_cli.models import resolve_bundle

DOCUMENTS = Path(__file__).parent / "documents"
QUESTION = "What is the bakery's monthly rent?"


def main() -> None:
    texts = {path.name: path.read_text("utf-8") for path in sorted(DOCUMENTS.iterdir())}
    server = Server(resolve_bundle(None), grpc_port=0, metrics_port=0)
    with server, Client(server.address) as client:
        info = server.info
        print(
            f"\nTriton serves {info.name} ({info.precision}) on {info.device} at {server.address}\n"
        )

        started = time.perf_counter()
        documents = {}
        # This model's default window is small, and the question needs a lease's whole text.
        embeddings = client.stream(texts.values(), window=info.max_window)
        for name, document in zip(texts, embeddings, strict=True):
            documents[name] = document
            print(f"  {name:<22}{document.tokens:>6,} tokens {len(document.spans):>4} chunks")
        token_rate = sum(embedding.tokens for embedding in documents.values()) / (
            time.perf_counter() - started
        )

        print_top_chunks(client, texts, documents)
        latencies = [measure_query_seconds(client) for _ in range(50)]
        peak_rss = sum(read_peak_rss(process.pid) for process in server.processes)
        print(f"\nThroughput     {token_rate:,.0f} tokens a second")
        print(f"Query latency  {statistics.median(latencies) * 1000:.1f} ms (median of 50)")
        print(f"Peak memory    {peak_rss / 1e6:,.0f} MB (Triton, its proxy and the engine)")
    print("\nTriton has stopped.")


def print_top_chunks(
    client: Client, texts: dict[str, str], documents: dict[str, Embedding]
) -> None:
    [query] = client.embed_queries([QUESTION])
    top_chunks = []
    for name, document in documents.items():
        scores = document.vectors @ query
        start, end = document.spans[scores.argmax()]
        top_chunks.append((scores.max(), name, texts[name][start:end].strip()))
    print(f"\n{QUESTION}  (Only a lease's opening paragraph names its tenant.)\n")
    for score, name, chunk in sorted(top_chunks, reverse=True)[:3]:
        print(f"  {score:.3f}  {name}  {chunk}")


def measure_query_seconds(client: Client) -> float:
    started = time.perf_counter()
    client.embed_queries([QUESTION])
    return time.perf_counter() - started


if __name__ == "__main__":
    main()
