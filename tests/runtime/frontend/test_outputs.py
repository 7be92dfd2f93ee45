import pickle

import numpy as np
import pytest

from latechunk import Embedder, LatechunkError
from latechunk.core.batch import ModelOutput
from latechunk.embedder import postprocessing
from latechunk.frontend.outputs import add_input_index


@pytest.mark.parametrize(("task", "label"), [("documents", "document"), ("queries", "query")])
def test_error_keeps_input_index_through_pickle(task, label):
    error = pickle.loads(pickle.dumps(add_input_index(LatechunkError("invalid"), task, 7)))
    assert type(error) is LatechunkError
    assert (str(error), error.input_index, error.reason) == (f"{label} 7: invalid", 7, "invalid")


@pytest.mark.parametrize("method", ["stream", "stream_document"])
def test_error_counts_chunks_from_start_of_document(models, monkeypatch, method):
    def assemble_with_nan(tokenized_section, outputs, **kwargs):
        if len(tokenized_section.chunk_lengths) and tokenized_section.chunk_lengths[-1] == len(
            "The last chunk."
        ):
            pooled = outputs[-1].pooled.copy()
            pooled[-1] = np.nan
            outputs = [*outputs[:-1], ModelOutput(vectors=outputs[-1].vectors, pooled=pooled)]
        return postprocessing.assemble_result(tokenized_section, outputs, **kwargs)

    monkeypatch.setattr("latechunk.embedder.embedder.assemble_result", assemble_with_nan)
    chunks = ["One of many short chunks."] * 70 + ["The last chunk."]
    inputs, index = ([chunks[:30], chunks], 1) if method == "stream" else (chunks, 0)
    with (
        Embedder(models.get_bundle("tiny", "float")) as model,
        pytest.raises(LatechunkError, match=f"document {index}: .* NaN or infinity for chunk 70$"),
    ):
        list(getattr(model, method)(inputs, window=16))
