"""A smoke test of the adapters' benchmark. No speed is asserted."""

from latechunk_bench.frameworks import compare_adapters


def test_benchmark_reports_each_adapter(client):
    lines = list(compare_adapters(client, document_count=2, rounds=1))
    assert [line.split()[0] for line in lines] == [
        "Client.embed_documents:",
        "LangChain",
        "LlamaIndex",
    ]
    assert "100.0% of the baseline" in lines[0]
