"""Check that an endpoint embeds a workload whole. One that truncates would look faster."""

from collections.abc import Sequence

import numpy as np

from latechunk_bench.performance.baselines.protocol import WorkloadSkipped
from latechunk_bench.performance.endpoint.client import EndpointClient
from latechunk_bench.performance.endpoint.connection import InputRejected

_PROBE_CHARACTERS = 64
_MIN_TEXT_CHARACTERS = 128  # within the input limit of any model


def validate_no_truncation(client: EndpointClient, texts: Sequence[str]) -> None:
    """Raise `WorkloadSkipped` if `client` rejects or truncates the longest of `texts`.

    OpenAI's API cannot disable truncation, so the text is also sent without its end, and without
    its start. If the vector or the token count does not change, that part was not embedded.
    """
    text = max(texts, key=lambda text: len(text.encode())).strip()
    if len(text) < _MIN_TEXT_CHARACTERS:
        return
    try:
        whole = client.embed_texts([text])
    except InputRejected as error:
        raise WorkloadSkipped(str(error)) from error
    for substring in (text[:-_PROBE_CHARACTERS], text[_PROBE_CHARACTERS:]):
        probe = client.embed_texts([substring])
        if probe.token_count == whole.token_count or np.array_equal(probe.vectors, whole.vectors):
            raise WorkloadSkipped(f"it truncates a text of {len(text):,} characters")
