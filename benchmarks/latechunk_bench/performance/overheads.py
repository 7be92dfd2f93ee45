"""Measure the costs outside the graph: startup, pre- and postprocessing, and memory growth."""

import subprocess
import sys
import time
from collections.abc import Sequence
from functools import partial

import numpy as np
import psutil

from latechunk import protocol
from latechunk.core.batch import ModelOutput, pack_sequences
from latechunk.core.requests import ModelInfo, Section
from latechunk.core.vectors import convert_vectors
from latechunk.embedder.postprocessing import assemble_result
from latechunk.embedder.preprocessing import tokenize_section
from latechunk.frontend.base import BaseEmbedder
from latechunk.frontend.sections import split_document
from latechunk.text.tokenizer import Tokenizer
from latechunk.utils.progress import track_progress
from latechunk_bench.performance.workloads import WorkloadGenerator
from latechunk_bench.timing import Timer, measure_seconds

_DOCUMENT_MEGABYTES = (0.1, 1, 10)


def measure_startup() -> dict[str, float]:
    """Return the median seconds to import latechunk, and to print the CLI's help."""
    commands = {
        "import latechunk": ["-c", "import latechunk"],
        "latechunk --help": ["-m", "latechunk", "--help"],
    }

    def measure_median_seconds(arguments: list[str]) -> float:
        command = [sys.executable, *arguments]
        run_command = partial(subprocess.run, command, check=True, capture_output=True)
        return float(np.median([measure_seconds(run_command) for _ in range(5)]))

    return {
        f"{name}, seconds": measure_median_seconds(arguments)
        for name, arguments in commands.items()
    }


def measure_processing(
    texts: Sequence[str], tokenizer: Tokenizer, info: ModelInfo, window: int | None = None
) -> tuple[int, float]:
    """Return the token count of `texts` and the CPU seconds to process them, without the graph.

    Constant arrays replace the graph's outputs.
    """
    params = info.resolve_params("documents", window=window)
    sections = (section for text in texts for section in split_document(text, params.window))
    token_count = 0
    with Timer(time.process_time) as timer:
        for section in sections:
            [decoded] = protocol.decode_sections(protocol.encode_sections([section]))
            assert isinstance(decoded, Section)
            tokenized = tokenize_section(decoded, params, tokenizer)
            outputs = []
            for sequence in tokenized.windows:
                pack_sequences([sequence])
                shape = len(sequence.spans), params.dimensions
                outputs.append(ModelOutput(np.ones(shape, np.int8), np.ones(shape, np.float32)))
            result = assemble_result(tokenized, outputs, info.head, params.dimensions)
            protocol.decode_response(protocol.pack_response([result]))
            convert_vectors(result.vectors, "float32")
            token_count += len(tokenized.token_range)
    return token_count, timer.seconds


def measure_processing_by_size(
    generator: WorkloadGenerator, tokenizer: Tokenizer, info: ModelInfo
) -> dict[str, float]:
    """Return the throughput of `measure_processing` for generated documents of each size."""
    rates = {}
    for megabytes in _DOCUMENT_MEGABYTES:
        text = generator.generate_prose(int(megabytes * 1e6), np.random.default_rng(0))
        token_count, seconds = measure_processing([text], tokenizer, info)
        rates[f"Outside the graph, a {megabytes} MB document, tokens per CPU second"] = (
            token_count / seconds
        )
    return rates


def run_soak_test(
    model: BaseEmbedder, generator: WorkloadGenerator, document_count: int
) -> dict[str, float]:
    """Embed `document_count` documents of random lengths, and return the RSS after each quarter."""
    rng = np.random.default_rng(0)
    lengths = (
        rng.lognormal(np.log(300), 1, document_count).clip(1, 4 * generator.window).astype(int)
    )
    texts = (generator.generate_prose(length, rng)[:length] for length in lengths)
    results = model.stream(texts, window=generator.window)
    sample_counts = {document_count * quarter // 4 for quarter in range(1, 5)}
    metrics = {}
    progress = track_progress(results, "soak", total=document_count, unit="document")
    for count, _ in enumerate(progress, 1):
        if count in sample_counts:
            rss_bytes = psutil.Process().memory_info().rss
            metrics[f"Resident after {count:,} documents, MB"] = rss_bytes / 1e6
    return metrics
