"""The benchmark's handle to a worker process."""

import json
import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from latechunk.engines import cuda_device
from latechunk.utils.processes import kill_process_group
from latechunk.utils.system import read_peak_rss, reset_peak_rss
from latechunk_bench.performance.baselines.protocol import (
    BenchmarkRequest,
    WorkerError,
    WorkerResult,
)


class WorkerProcess:
    """Runs the implementation `name` in a subprocess, which starts on first use.

    Args:
        config: The keyword arguments of the implementation's constructor.
        interpreter: The Python executable of another environment.
        measured_pids: The processes whose memory is reported. The default is the worker itself.
        show_log: Pass the worker's stderr through, instead of capturing it for `WorkerError`.
    """

    def __init__(
        self,
        name: str,
        config: dict[str, Any],
        interpreter: Path | None = None,
        measured_pids: list[int] | None = None,
        *,
        show_log: bool = False,
    ) -> None:
        self.name = name
        self.load_seconds: float | None = None
        self._config = config
        self._interpreter = interpreter
        self._measured_pids = measured_pids
        self._show_log = show_log
        self._temp_directory = Path(config["temp_directory"])
        self._log_path = self._temp_directory / f"{name}.log"
        self._process: subprocess.Popen[str] | None = None
        self._prepared_requests: list[BenchmarkRequest] | None = None
        self._gpu_bytes = 0

    def run(self, requests: list[BenchmarkRequest]) -> WorkerResult:
        """Time `requests` once. Raise `WorkerError` if the worker fails."""
        initial_gpu_bytes = self._get_used_gpu_bytes()
        process = self._process or self._start()
        if self._prepared_requests is not requests:
            self._send_command(process, prepare=requests)
            self._prepared_requests = requests
        measured_pids = [process.pid] if self._measured_pids is None else self._measured_pids
        for pid in measured_pids:
            reset_peak_rss(pid)
        vectors_path = self._temp_directory / "vectors.npy"
        seconds = self._send_command(process, run=str(vectors_path))["seconds"]
        # Workers run one at a time and use caching allocators, so total growth equals the peak.
        self._gpu_bytes += self._get_used_gpu_bytes() - initial_gpu_bytes
        gpu_bytes = self._gpu_bytes if self._measured_pids is None else None
        peak_bytes = sum(map(read_peak_rss, measured_pids))
        result = WorkerResult(seconds, peak_bytes or None, gpu_bytes or None, np.load(vectors_path))
        # A worker that retains gigabytes of workspace memory would starve the other workers.
        if _get_rss(process) - self._rss_after_load > psutil.virtual_memory().total / 6:
            self.stop()
        return result

    def stop(self) -> None:
        """Kill the worker's process group. The next `run` restarts it."""
        if self._process:
            with suppress(BrokenPipeError), self._process:
                kill_process_group(self._process)
        self._process = self._prepared_requests = None
        self._gpu_bytes = 0

    def _get_used_gpu_bytes(self) -> int:
        gpus = (
            cuda_device.get_gpu_info(device) for device in set(self._config["devices"]) - {"cpu"}
        )
        return sum(gpu.total_bytes - gpu.free_bytes for gpu in gpus)

    def _start(self) -> subprocess.Popen[str]:
        environment = os.environ | {"OMP_NUM_THREADS": str(self._config["threads"])}
        if self._interpreter:  # expose only this package to the other environment
            link = self._temp_directory / self.name / "latechunk_bench"
            if not link.exists():
                link.parent.mkdir()
                link.symlink_to(Path(__file__).parents[2])
            environment["PYTHONPATH"] = str(link.parent)
        with self._log_path.open("wb") as log:
            self._process = subprocess.Popen(
                [
                    self._interpreter or sys.executable,
                    "-m",
                    "latechunk_bench.performance.baselines.worker",
                ],
                env=environment,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=None if self._show_log else log,
                text=True,
                start_new_session=True,
            )
        process = self._process
        seconds = self._send_command(process, load={"name": self.name, **self._config})["seconds"]
        self.load_seconds = self.load_seconds or seconds
        self._rss_after_load = _get_rss(process)
        return process

    def _send_command(self, process: Any, **command: Any) -> Any:
        with suppress(BrokenPipeError):  # the process has exited, which is reported below
            print(json.dumps(command), file=process.stdin, flush=True)
        line = process.stdout.readline()
        response = (
            json.loads(line) if line else {"error": f"worker exited with status {process.wait()}"}
        )
        if "error" in response:
            self.stop()
            log = self._log_path.read_text(errors="replace")
            raise WorkerError(response["error"].partition("\n")[0][:200], log)
        return response


def _get_rss(process: subprocess.Popen[str]) -> int:
    return psutil.Process(process.pid).memory_info().rss
