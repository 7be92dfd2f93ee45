"""Run the evaluations of `latechunk eval` and write their reports."""

import json
import sqlite3
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace

from latechunk.core.literals import ChunkSize, Dtype
from latechunk.embedder.embedder import Embedder
from latechunk.errors import LatechunkError
from latechunk.frontend.base import BaseEmbedder
from latechunk_bench.evaluation.comparison import MetricDifference, compare_scores
from latechunk_bench.evaluation.config import EvaluationConfig, NeedleConfig, RetrievalConfig
from latechunk_bench.evaluation.embedding_cache import EmbeddingCache, open_database
from latechunk_bench.evaluation.loaders import load_dataset
from latechunk_bench.evaluation.needle.haystacks import HaystackGenerator, load_needles
from latechunk_bench.evaluation.needle.report import build_needle_report
from latechunk_bench.evaluation.needle.trials import TrialGrid, run_trials
from latechunk_bench.evaluation.report import build_retrieval_report, get_primary_metric
from latechunk_bench.evaluation.retrieval import RetrievalEvaluator, RunConfig, SweepConfig
from latechunk_bench.evaluation.synthetic.generator import generate_dataset
from latechunk_bench.reporting.report import Report
from latechunk_export.calibration.datasets import (
    CALIBRATION_DIRECTORY,
    CHECK_DIRECTORY,
    read_sample_texts,
)

type ModelOpener = Callable[[str | None, str | None, str | None], BaseEmbedder]
type _CacheOpener = Callable[[str | None, str | None, str | None], EmbeddingCache]


def evaluate_retrieval(config: RetrievalConfig, open_model: ModelOpener) -> bool:
    """Score and report `config.dataset`. Return False if the model fails `config.max_drop`.

    Args:
        open_model: Opens a model name or a server address with the name of a model there.
    """
    dataset = (
        generate_dataset()
        if config.dataset == "synthetic"
        else load_dataset(config.dataset, config.split)
    )
    differences: list[MetricDifference] = []
    with _open_caches(config, open_model) as (document_cache, query_cache, open_cache):
        settings = _list_settings(config, document_cache)
        if config.has_baseline:  # opened first, so that an invalid baseline fails immediately
            baseline_cache = open_cache(
                config.baseline, config.baseline_server, config.baseline_server_model
            )
            baseline_setting = _resolve_setting(
                baseline_cache,
                config.baseline_dimensions,
                config.baseline_window,
                config.baseline_chunk_size,
                config.baseline_dtype,
            )
            baseline_setting = replace(baseline_setting, condition=settings[0][1].condition)

        evaluation = RetrievalEvaluator(dataset, document_cache, query_cache, config.k)
        runs = [evaluation.run(sweep, setting) for sweep, setting in settings]
        summary = [f"Model: {document_cache.name}"]
        if config.has_baseline:
            info = baseline_cache.info
            shares_queries = info.only_for and info.fingerprint == document_cache.info.fingerprint
            baseline_run = RetrievalEvaluator(
                dataset, baseline_cache, query_cache if shares_queries else baseline_cache, config.k
            ).run("", baseline_setting)
            differences = compare_scores(runs[0].scores, baseline_run.scores)
            summary.append(f"Baseline: {baseline_cache.name}. {baseline_setting.format_summary()}")
    _write_report(build_retrieval_report(dataset, summary, runs, differences), config)

    if config.max_drop:
        [difference] = (
            entry for entry in differences if entry.metric == get_primary_metric(runs[0])
        )
        if difference.exceeds_max_drop(config.max_drop):
            print(
                f"latechunk: {difference.metric} may be down by {-100 * difference.low:.2f} "
                f"points, which exceeds --max-drop={config.max_drop}",
                file=sys.stderr,
            )
            return False
    return True


def evaluate_needles(config: NeedleConfig, open_model: ModelOpener) -> None:
    """Run and report the needle trials of `config`, with the models that `open_model` opens."""
    texts = read_sample_texts(
        config.text or [CALIBRATION_DIRECTORY / "prose.txt", CHECK_DIRECTORY / "report.txt"]
    )
    with _open_caches(config, open_model) as (document_cache, query_cache, _):
        window = document_cache.info.resolve_params("documents", window=config.window).window
        selected_needles = load_needles()[: config.needles]
        plan = TrialGrid(
            selected_needles,
            config.lengths,
            config.positions,
            config.forms,
            config.conditions,
            window,
            config.seed,
        )
        haystacks = HaystackGenerator(texts, document_cache.count_tokens)
        trials = list(run_trials(plan, haystacks, document_cache, query_cache))
    summary = [
        f"Model: {document_cache.name}, window {window:,}",
        f"{len(selected_needles)} model-written needles at {config.positions} positions. Except in "
        f"their own tables, needles are {config.forms[0]} and questions are not expanded.",
    ]
    _write_report(build_needle_report(summary, trials), config)


@contextmanager
def _open_caches(
    config: EvaluationConfig, open_model: ModelOpener
) -> Iterator[tuple[EmbeddingCache, EmbeddingCache, _CacheOpener]]:
    """Yield the document cache, the query cache, and a function that opens another cache."""
    with ExitStack() as stack:

        def open_cache(
            bundle: str | None, server: str | None, server_model: str | None
        ) -> EmbeddingCache:
            model = stack.enter_context(open_model(bundle, server, server_model))
            info = model.info
            # A server can replace its bundle without notice, so its vectors are not persisted.
            cache_path = isinstance(model, Embedder) and config.cache
            checksums = json.dumps(model.manifest.checksums) if isinstance(model, Embedder) else ""
            database = stack.enter_context(closing(open_database(str(cache_path or ""))))
            name = f"{info.name} ({info.precision}, on {server or info.device})"
            return EmbeddingCache(
                model, name, f"{info.fingerprint} {info.device} {checksums}", database
            )

        try:
            document_cache = open_cache(config.model, config.server, config.server_model)
            query_cache = (
                open_cache(config.query_model, None, None) if config.query_model else document_cache
            )
            if query_cache.info.fingerprint != document_cache.info.fingerprint:
                raise LatechunkError("--query-model is in another vector space than the model")
            yield document_cache, query_cache, open_cache
        except (sqlite3.Error, OSError) as error:
            location = config.cache or "a temporary file"
            raise LatechunkError(f"could not keep vectors in {location}: {error}") from error


def _list_settings(config: RetrievalConfig, cache: EmbeddingCache) -> list[tuple[str, RunConfig]]:
    """Return each setting with its sweep's name. All are validated before any is evaluated."""
    info = cache.info
    base_setting = _resolve_setting(
        cache, config.dimensions, config.window, config.chunk_size, config.dtype
    )
    windows = [window for window in (128, 512, 2048, 8192) if window < info.long_window]
    sweeps = SweepConfig(
        config.conditions,
        config.sweep_storage,
        _resolve_sweep(config.sweep_chunk_size, ["sentence", 64, 128, 256, 512]),
        _resolve_sweep(config.sweep_window, [*windows, info.long_window]),
    )
    settings = list(sweeps.iter_configs(base_setting, info.dimensions))
    for _, setting in settings:
        info.resolve_params("documents", setting.dimensions, setting.window, setting.chunk_size)
    return settings


def _resolve_setting(
    cache: EmbeddingCache,
    dimensions: int | None,
    window: int | None,
    chunk_size: ChunkSize | None,
    dtype: Dtype | None,
) -> RunConfig:
    """Replace each None with the default of the model behind `cache`."""
    params = cache.info.resolve_params("documents", dimensions, window, chunk_size)
    chunk_size = params.chunk_size or "sentence"
    return RunConfig("contextual", params.window, chunk_size, params.dimensions, dtype or "float32")


def _resolve_sweep[T](values: Sequence[T] | None, defaults: Sequence[T]) -> list[T]:
    return [] if values is None else list(values or defaults)


def _write_report(report: Report, config: EvaluationConfig) -> None:
    report.print()
    if config.json:
        config.json.write_text(json.dumps(report.data, allow_nan=False) + "\n")
    if config.html:
        report.write_html(config.html)
