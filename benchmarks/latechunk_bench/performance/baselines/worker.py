"""The worker process. It reads one JSON command per line, and writes one JSON response each."""

import json
import os
import sys
import traceback
from pathlib import Path
from typing import Any

import numpy as np

from latechunk_bench.performance.baselines.protocol import Implementation
from latechunk_bench.timing import Timer


def main() -> None:
    response_stream = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # keep the libraries' output out of the response stream
    implementation: Implementation
    prepared: list[Any] = []
    for line in sys.stdin:
        command = json.loads(line)
        response: dict[str, Any] = {}
        try:
            if "load" in command:
                with Timer() as timer:
                    implementation = _load_implementation(**command["load"])
                response["seconds"] = timer.seconds
            elif "prepare" in command:
                prepared = implementation.prepare(command["prepare"])
            else:
                response["seconds"] = _time_requests(implementation, prepared, Path(command["run"]))
        except Exception as error:
            traceback.print_exc()
            response["error"] = f"{type(error).__name__}: {error}"
        print(json.dumps(response), file=response_stream)


def _load_implementation(name: str, **config: Any) -> Implementation:
    if name.startswith("latechunk"):
        from latechunk_bench.performance.baselines.latechunk_candidate import LatechunkCandidate

        return LatechunkCandidate(name, **config)
    if name.startswith("vllm"):
        from latechunk_bench.performance.baselines.vllm_baseline import VllmBaseline

        return VllmBaseline(name, **config)
    from latechunk_bench.performance.baselines.libraries import load_baseline

    return load_baseline(name, **config)


def _time_requests(
    implementation: Implementation, prepared: list[Any], vectors_path: Path
) -> list[float]:
    seconds, results = [], []
    for request in prepared:
        with Timer() as timer:
            results.append(implementation.embed(request))
        seconds.append(timer.seconds)
    np.save(vectors_path, np.concatenate(results))
    return seconds


if __name__ == "__main__":
    main()
