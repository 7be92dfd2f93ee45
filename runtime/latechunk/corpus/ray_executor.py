"""Embed records on Ray Data, which schedules the engines, feeds them and retries lost tasks.

The driver reads the files and writes the index, so workers need the bundle and no other file.
"""

import logging
import os
import pickle
import site
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import platformdirs
import pyarrow as pa
import ray
import ray.data
from ray.exceptions import RayError

from latechunk.bundle.loader import Bundle
from latechunk.core.requests import CHARACTERS_PER_TOKEN
from latechunk.corpus.embedding import PendingRecord, embed_records
from latechunk.corpus.storage.embedded_chunks import EmbeddedChunks
from latechunk.corpus.storage.entries import RuleVersions
from latechunk.corpus.storage.shard import IndexConfig
from latechunk.embedder.embedder import Embedder
from latechunk.engines.base import get_default_token_budget
from latechunk.errors import LatechunkError

_MAX_DEFAULT_THREADS = 8
_TASK_CHARACTERS_PER_TOKEN = 8 * CHARACTERS_PER_TOKEN  # eight batches keep an engine busy
_BLOCK_BYTES = 16 * 2**20
_SCALE_UP_TIMEOUT_SECONDS = 900


class RayExecutor:
    """Runs `bundle` on a Ray cluster, with one engine per GPU or per `threads` cores.

    `report_wait` is called with a message before waiting for the autoscaler to add a node. Without
    it, a cluster that has no suitable node is an error.
    """

    def __init__(
        self,
        bundle: Bundle,
        threads: int | None,
        token_budget: int | None,
        report_wait: Callable[[str], None] | None = None,
    ) -> None:
        self._bundle_directory, self._token_budget = bundle.directory.resolve(), token_budget
        self._uses_gpus = bundle.manifest.target != "cpu"
        self._versions = RuleVersions.from_model(bundle.manifest.create_model_info("ray"))
        self._threads, self._report_wait = threads, report_wait
        self._resource = "GPU" if self._uses_gpus else "CPU"
        if not report_wait and not self._count_engines():
            raise LatechunkError(self._describe_missing_resource())

    def embed_records(
        self, records: Iterator[PendingRecord], settings: IndexConfig
    ) -> Iterator[EmbeddedChunks]:
        """Embed `records` with the index's `settings`, in order. All records are read first."""
        # Ray keeps these, on disk if need be, to give a lost worker's task to another. A task is
        # one row, because Ray requires a `batch_size` on GPUs.
        tasks: list[Any] = [ray.put(_serialize_block([task])) for task in self._iter_tasks(records)]
        if not tasks:
            return
        if engine_count := self._count_engines():
            pool = ray.data.ActorPoolStrategy(size=min(engine_count, len(tasks)))
        else:
            self._wait_for_node()
            pool = ray.data.ActorPoolStrategy(min_size=1, max_size=len(tasks))
        threads = None if self._uses_gpus else self._get_engine_reservation()
        results = ray.data.from_arrow_refs(tasks).map_batches(
            _Worker,
            fn_constructor_args=(
                self._bundle_directory,
                settings,
                self._versions,
                threads,
                self._token_budget,
            ),
            compute=pool,
            batch_size=1,
            batch_format="pyarrow",
            num_cpus=threads or 0,
            num_gpus=int(self._uses_gpus),
        )
        for block in results.iter_batches(
            batch_size=None, batch_format="pyarrow", prefetch_batches=0
        ):
            yield from _deserialize_block(block)

    def _get_node_sizes(self) -> list[int]:
        nodes = [node for node in ray.nodes() if node["Alive"]]  # type: ignore[no-untyped-call]
        return [size for node in nodes if (size := int(node["Resources"].get(self._resource, 0)))]

    def _get_engine_reservation(self) -> int:
        """Return the GPUs or cores that one engine reserves."""
        if self._uses_gpus:
            return 1
        return self._threads or min([_MAX_DEFAULT_THREADS, *self._get_node_sizes()])

    def _count_engines(self) -> int:
        reservation = self._get_engine_reservation()
        return sum(size // reservation for size in self._get_node_sizes())

    def _describe_missing_resource(self) -> str:
        reservation = 1 if self._uses_gpus else self._threads or 1
        return f"no node of the Ray cluster has {reservation} {self._resource}"

    def _wait_for_node(self) -> None:
        """Submit a task, which makes the autoscaler add a node, and wait for it to run."""
        timeout = _SCALE_UP_TIMEOUT_SECONDS
        if self._report_wait:
            self._report_wait(
                f"{self._describe_missing_resource()}: waiting up to {timeout} s for one"
            )
        cpu_count, gpu_count = (0, 1) if self._uses_gpus else (self._threads or 1, 0)
        probe = ray.remote(num_cpus=cpu_count, num_gpus=gpu_count)(lambda: None).remote()
        if not ray.wait([probe], timeout=timeout)[0]:
            raise LatechunkError(
                f"{self._describe_missing_resource()}, and none was added in {timeout} s"
            )

    def _iter_tasks(self, records: Iterator[PendingRecord]) -> Iterator[list[PendingRecord]]:
        token_budget = self._token_budget or get_default_token_budget(
            "cuda:0" if self._uses_gpus else "cpu"
        )
        task, character_count = [], 0
        for record, update in records:
            task.append((record, update))
            content = record.content
            character_count += 1 + (
                len(content) if isinstance(content, str) else sum(map(len, content))
            )
            if character_count >= _TASK_CHARACTERS_PER_TOKEN * token_budget:
                yield task
                task, character_count = [], 0
        if task:
            yield task


@contextmanager
def connect_to_ray(address: str) -> Iterator[None]:
    """Connect to the cluster at `address`, or start a temporary one if it is `local`."""
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    os.environ.setdefault("RAY_BACKEND_LOG_LEVEL", "fatal")  # it calls Ray Data's own actors unsafe
    try:
        if address == "local":
            _start_local_cluster()
        else:
            ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except (ConnectionError, RuntimeError, ValueError) as error:
        raise LatechunkError(f"could not join the Ray cluster at {address}: {error}") from error
    logging.getLogger("ray.data").setLevel(logging.CRITICAL)
    context = ray.data.DataContext.get_current()
    context.enable_progress_bars = False
    context.execution_options.preserve_order = True
    context.target_max_block_size = _BLOCK_BYTES
    context.execution_no_progress_timeout_s = -1  # one window can take an hour on a CPU
    try:
        yield
    except RayError as error:
        raise LatechunkError(
            f"on the Ray cluster: {str(error).strip().splitlines()[-1]}"
        ) from error
    finally:
        ray.shutdown()


def _start_local_cluster() -> None:
    """Start Ray on loopback, without its probes of cloud metadata services.

    Its head sends those even with usage statistics off, unless `HOME` has a bootstrap file.
    """
    home = str(Path.home())
    directory = platformdirs.user_cache_path("latechunk") / "ray"
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "ray_bootstrap_config.yaml").write_text("{}")
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # on Linux too, this selects loopback
    ray._private.ray_constants.ENABLE_RAY_CLUSTER = False  # read from that variable on import
    # Workers inherit HOME, under which they would look for packages and kernel caches.
    os.environ.setdefault("XDG_CACHE_HOME", str(platformdirs.user_cache_path()))
    os.environ.setdefault("TRITON_HOME", home)
    os.environ.setdefault("PYTHONUSERBASE", site.getuserbase())
    os.environ["HOME"] = str(directory)
    try:
        ray.init(
            "local",
            include_dashboard=False,
            logging_level=logging.ERROR,
            log_to_driver=False,
            _node_ip_address="127.0.0.1",
        )
    finally:
        os.environ["HOME"] = home


class _Worker:
    def __init__(
        self,
        bundle_directory: Path,
        config: IndexConfig,
        versions: RuleVersions,
        threads: int | None,
        token_budget: int | None,
    ) -> None:
        self._model = Embedder(bundle_directory, threads=threads, token_budget=token_budget)
        self._config = config
        info = self._model.info
        if info.fingerprint != config.fingerprint:
            raise LatechunkError(
                f"a node's {bundle_directory} contains {info.name}, whose fingerprint differs "
                "from the driver's"
            )
        if RuleVersions.from_model(info) != versions:
            raise LatechunkError("a node's version of latechunk differs from the driver's")

    def __call__(self, task: pa.Table) -> Iterator[pa.Table]:
        [records] = _deserialize_block(task)
        for chunks in embed_records(records, self._model, self._config):
            yield _serialize_block([chunks])


def _serialize_block(items: list[Any]) -> pa.Table:
    return pa.table({"item": pa.array(map(pickle.dumps, items), pa.large_binary())})


def _deserialize_block(block: pa.Table) -> Iterator[Any]:
    return (pickle.loads(item.as_buffer()) for item in block["item"])
