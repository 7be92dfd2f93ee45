"""The entry points that Triton's Python backend calls."""

import json
import threading
from pathlib import Path
from typing import Any

import numpy as np
import triton_python_backend_utils as triton

from .channel import FATAL_PREFIX
from .dispatcher import RequestDispatcher, send_error, send_outputs
from .inputs import deserialize_texts
from .supervisor import EngineError, EngineSupervisor, configure_log, write_log

_EXPECTED_PROBE = b"latechunk\n"  # the content of warmup/probe


class TritonPythonModel:
    def initialize(self, arguments: dict[str, str]) -> None:
        model = arguments["model_name"]
        configure_log(model)
        bundle = Path(arguments["model_repository"], arguments["model_version"], "bundle")
        parameters = json.loads(arguments["model_config"]).get("parameters", {})
        load_arguments = {
            "model": model,
            "bundle": str(bundle),
            "parameters": {name: value["string_value"] for name, value in parameters.items()},
        }
        # Triton 2.51 calls this before `execute`, and its own version has no limit.
        triton.deserialize_bytes_tensor = deserialize_texts
        self._is_warmed_up = False
        self._dispatcher = RequestDispatcher(model)
        try:
            self._supervisor = EngineSupervisor(load_arguments, self._dispatcher)
        except EngineError as error:
            write_log(str(error), FATAL_PREFIX)
            raise
        self._poller = threading.Thread(target=self._dispatcher.poll_cancellations)
        self._poller.start()

    def execute(self, requests: list[Any]) -> None:
        """Forward each request. The supervisor's thread sends its response."""
        for request in requests:
            inputs = {tensor.name(): tensor.as_numpy() for tensor in request.inputs()}
            if "probe" in inputs:
                self._check_probe(request.get_response_sender(), inputs["probe"].tobytes())
            else:
                self._dispatcher.forward_request(request, inputs)

    def is_ready(self) -> bool:
        """Triton 2.51 does not call this; newer releases do, for their health endpoints."""
        return self._dispatcher.is_ready

    def finalize(self) -> None:
        """Wait for the pending requests, then stop the engine."""
        self._dispatcher.begin_drain()
        self._poller.join()
        self._supervisor.close()
        self._dispatcher.close()

    def _check_probe(self, sender: Any, probe: bytes) -> None:
        if probe == _EXPECTED_PROBE:
            self._is_warmed_up = True
            send_outputs(sender, {})
            return
        message = (
            f"this Triton's Python backend corrupts arrays under numpy {np.__version__}. "
            "Install numpy<2 in Triton's own Python"
        )
        if (
            not self._is_warmed_up
        ):  # a failed warm-up can crash Triton 2.51 before it logs the cause
            write_log(message, FATAL_PREFIX)
        send_error(sender, "INVALID_ARG", message)
