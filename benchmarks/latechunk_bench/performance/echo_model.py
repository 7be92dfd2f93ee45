"""A minimal model for Triton's Python backend, which returns its input. Triton runs a copy."""

from typing import Any

import triton_python_backend_utils as triton


class TritonPythonModel:
    def execute(self, requests: list[Any]) -> list[Any]:
        return [
            triton.InferenceResponse([triton.Tensor("echo", request.inputs()[0].as_numpy())])
            for request in requests
        ]
