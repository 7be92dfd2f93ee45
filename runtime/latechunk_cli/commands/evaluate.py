"""`latechunk eval`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from latechunk.utils.options import SEED, Option, parse_positive_int
from latechunk_bench.evaluation.config import EvaluationConfig, NeedleConfig, RetrievalConfig
from latechunk_cli.models import open_model
from latechunk_cli.output import validate_output_files

if TYPE_CHECKING:
    from latechunk_bench.evaluation.runner import ModelOpener

_DATASET = Option("A JSON Lines or SQuAD file, a BEIR or ConTEB directory, or `synthetic`.", "SET")


def evaluate_retrieval(
    dataset: Annotated[str, _DATASET], /, **options: Annotated[Any, RetrievalConfig]
) -> int:
    """Score labeled queries: nDCG@10, and the recall of documents, answers and evidence."""
    from latechunk_bench.evaluation import runner

    config = RetrievalConfig(dataset=dataset, **options)
    validate_output_files(config.json, config.html, config.cache)
    return 0 if runner.evaluate_retrieval(config, _create_model_opener(config)) else 1


def evaluate_needles(**options: Annotated[Any, NeedleConfig]) -> None:
    """Measure needle-in-a-haystack retrieval by document length and needle position."""
    from latechunk_bench.evaluation import runner

    config = NeedleConfig(**options)
    validate_output_files(config.json, config.html, config.cache)
    runner.evaluate_needles(config, _create_model_opener(config))


def generate_dataset(
    *,
    output: Annotated[Path, Option("The output file.", "FILE", short_flag="-o")],
    families: Annotated[
        int, Option("The number of groups of 4 documents and 48 queries.", parse=parse_positive_int)
    ] = 8,
    padding: Annotated[
        int, Option("The sentence count between passages.", parse=parse_positive_int)
    ] = 6,
    seed: Annotated[int, SEED] = 0,
) -> None:
    """Write a synthetic dataset of context-dependent queries as JSON Lines."""
    from latechunk_bench.evaluation.synthetic import generator

    validate_output_files(output)
    dataset = generator.generate_dataset(families, padding, seed)
    dataset.write(output)
    print(f"Wrote {len(dataset.contents):,} documents and {len(dataset.queries):,} queries.")


def _create_model_opener(config: EvaluationConfig) -> "ModelOpener":
    return lambda model, server, server_model: open_model(
        model,
        server,
        config.devices,
        config.threads,
        config.token_budget,
        server_model=server_model,
    )
