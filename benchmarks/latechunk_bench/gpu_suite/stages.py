"""Runs the suite's stages, each in a process of its own, so one that fails costs only itself."""

import json
import os
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

from latechunk.utils.processes import kill_process_group

PASSED, NOT_INSTALLED = "passed", "not installed"


class StageRunner:
    def __init__(self, output_directory: Path, timeout: float) -> None:
        self._output_directory = output_directory
        self._deadline = time.monotonic() + timeout
        self._stages: dict[str, dict[str, object]] = {}
        self._lock = threading.Lock()

    @property
    def all_passed(self) -> bool:
        return all(stage["outcome"] in (PASSED, NOT_INSTALLED) for stage in self._stages.values())

    def check_available(self, name: str, requirement: object) -> bool:
        if not requirement:
            self._record_outcome(name, NOT_INSTALLED, 0)
        return bool(requirement)

    def run_stage(self, name: str, timeout: float, *command: object, echo: bool = False) -> bool:
        """Run `python -m command`. Its output goes to a log, or with `echo` only its stderr."""
        started, outcome = time.monotonic(), "out of time"
        if (timeout := min(timeout, self._deadline - started)) > 0:
            with (self._output_directory / f"{name}.log").open("w") as log:
                process = subprocess.Popen(
                    [sys.executable, "-m", *map(str, command)],
                    stdout=None if echo else log,
                    stderr=log,
                    env=os.environ | {"HF_HUB_OFFLINE": "1"},
                    start_new_session=True,
                )
            try:
                with suppress(subprocess.TimeoutExpired):
                    outcome = "failed" if process.wait(timeout) else PASSED
            finally:
                kill_process_group(process)
        self._record_outcome(name, outcome, time.monotonic() - started)
        return outcome == PASSED

    def _record_outcome(self, name: str, outcome: str, seconds: float) -> None:
        with self._lock:
            self._stages[name] = {"outcome": outcome, "seconds": round(seconds, 1)}
            text = json.dumps(self._stages, indent=1) + "\n"
            (self._output_directory / "stages.json").write_text(text)
            print(f"{name}: {outcome} ({seconds:.0f} s)", flush=True)
