"""Run a corpus job: list the input files, open the index, and embed with a model or on Ray."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from latechunk.bundle.loader import Bundle
from latechunk.core.literals import ChunkSize, Dtype
from latechunk.core.requests import ModelInfo
from latechunk.corpus.embedding import PendingRecord, embed_records
from latechunk.corpus.identity import UpdatePolicy
from latechunk.corpus.job import EmbeddingJob
from latechunk.corpus.readers.records import list_suffixes
from latechunk.corpus.readers.table_rows import ReaderConfig
from latechunk.corpus.storage.embedded_chunks import EmbeddedChunks
from latechunk.corpus.storage.entries import RuleVersions
from latechunk.corpus.storage.index_writer import open_index_writer
from latechunk.corpus.storage.shard import IndexConfig, Origin, read_stored_window
from latechunk.corpus.stored_records import InputIndex
from latechunk.corpus.summary import JobSummary
from latechunk.errors import LatechunkError
from latechunk.frontend.base import BaseEmbedder
from latechunk.io.files import InputListing, find_files

type _EmbedFunction = Callable[[Iterator[PendingRecord], IndexConfig], Iterator[EmbeddedChunks]]


@dataclass(frozen=True)
class CorpusConfig:
    """The parameters of a corpus job. `window` defaults to the index's, and then the model's."""

    index_directory: Path
    origin: Origin
    reader: ReaderConfig = field(default_factory=ReaderConfig)
    policy: UpdatePolicy = field(default_factory=UpdatePolicy)
    dimensions: int | None = None
    dtype: Dtype = "float32"
    window: int | None = None
    chunk_size: ChunkSize | None = None


class CorpusRunner:
    """Embeds the files at `paths` into an index.

    The constructor lists the files, so that an invalid path fails before a model is loaded.

    Args:
        paths: Files, directories, globs, URLs, or `-` for stdin. Or else one index directory.
        report: Receives each notice, such as one for a skipped record.
    """

    def __init__(
        self, paths: Iterable[str], config: CorpusConfig, report: Callable[[str], None]
    ) -> None:
        self._config, self._report = config, report
        paths = list(paths)
        self._input_index = InputIndex.find_in_paths(paths)
        if self._input_index:
            _validate_migration(self._input_index.directory, config)
            self.listing = InputListing()
        else:
            self.listing = find_files(
                paths, list_suffixes(config.reader, with_documents=True), config.index_directory
            )
        has_pipe = not all(file.filesystem for file in self.listing.files)
        if has_pipe and config.policy.prune and not config.policy.id_prefix:
            raise LatechunkError(
                "--prune on a pipe needs --id-prefix, which identifies its documents"
            )

    def run_with_model(self, model: BaseEmbedder) -> JobSummary:
        """Embed with `model`, which is an in-process engine or a client."""
        return self._run_job(
            model.info,
            lambda records, config: embed_records(records, model, config),
            is_streaming=True,
        )

    def run_on_ray(
        self, address: str, bundle_directory: Path, threads: int | None, token_budget: int | None
    ) -> JobSummary:
        """Embed on the Ray cluster at `address`, with `threads` and `token_budget` per engine."""
        from latechunk.corpus.ray_executor import RayExecutor, connect_to_ray  # needs Ray

        bundle = Bundle(bundle_directory)
        info = bundle.manifest.create_model_info("ray")
        with connect_to_ray(address):
            report_wait = None if address == "local" else self._report
            executor = RayExecutor(bundle, threads, token_budget, report_wait)
            return self._run_job(info, executor.embed_records, is_streaming=False)

    def _run_job(self, info: ModelInfo, embed: _EmbedFunction, is_streaming: bool) -> JobSummary:
        config = self._config
        window = config.window or read_stored_window(config.index_directory, info.fingerprint)
        params = info.resolve_params("documents", config.dimensions, window, config.chunk_size)
        index_config = IndexConfig.from_model(info, params, config.dtype)
        versions = RuleVersions.from_model(info)
        with open_index_writer(
            config.index_directory, index_config, config.origin, info.name
        ) as writer:
            job = EmbeddingJob(
                writer,
                self.listing,
                config.reader,
                config.policy,
                versions,
                self._report,
                self._input_index,
            )
            return job.run(lambda records: embed(records, index_config), is_streaming)


def _validate_migration(input_directory: Path, config: CorpusConfig) -> None:
    if config.index_directory.resolve().is_relative_to(input_directory.resolve()):
        raise LatechunkError(
            f"--output {config.index_directory} must be outside the input index {input_directory}"
        )
    if config.policy.id_prefix or config.reader != ReaderConfig():
        raise LatechunkError(
            f"{input_directory} is an index, whose documents are copied as they are: it takes "
            "no --id-prefix, and no option that describes input files"
        )
