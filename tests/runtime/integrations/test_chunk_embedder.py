import asyncio
import threading

import pytest

from latechunk.integrations.chunk_embedder import ChunkEmbedder


def test_cancelled_task_stops_submitting_to_embedder(models, monkeypatch):
    model = models.get_embedder("modernbert-tiny", "float")
    submit, submitted_counts = model.submit, []
    started, resumed = threading.Event(), threading.Event()

    def submit_after_resume(sections, params):
        submitted_counts.append(len(sections))
        started.set()
        assert resumed.wait(30)
        return submit(sections, params)

    async def cancel_embedding():
        task = asyncio.create_task(embedder.aembed_chunks(texts, None))
        await asyncio.to_thread(started.wait, 30)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        resumed.set()

    monkeypatch.setattr(model, "submit", submit_after_resume)
    embedder = ChunkEmbedder(model, dimensions=None, window=None)
    texts = ["a"] * (3 * model.get_flow_limits().max_sections)
    asyncio.run(cancel_embedding())  # it joins the worker thread
    assert len(submitted_counts) == 1
