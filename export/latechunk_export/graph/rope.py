"""Rotary position embedding (RoPE) tables, with optional YaRN scaling."""

import math
from dataclasses import astuple, dataclass
from typing import Annotated

import numpy as np

from latechunk.utils.array_types import FloatArray
from latechunk.utils.serialization import Key


@dataclass(frozen=True)
class YarnConfig:
    """YaRN: divides by `factor` the frequencies with few rotations in `original_max_position`."""

    factor: Annotated[float, Key("factor")]
    original_max_position: Annotated[int, Key("reach")]
    beta_fast: Annotated[float, Key("fast_turns")]
    beta_slow: Annotated[float, Key("slow_turns")]
    query_scaling_beta: Annotated[float, Key("growth")] = 0
    """Scales the values by `1 + query_scaling_beta * ln(1 + position // original_max_position)`."""


@dataclass(frozen=True)
class RopeConfig:
    """RoPE on the first `rotary_dim` channels of a head, pairing `i` with `i + rotary_dim / 2`."""

    rotary_dim: int
    rope_theta: float
    max_position: int
    yarn: YarnConfig | None = None

    @property
    def name(self) -> str:
        parameters = (self.rotary_dim, self.rope_theta, *(astuple(self.yarn) if self.yarn else ()))
        return ".".join(f"{parameter:g}" for parameter in parameters)

    def compute_table(self, function: np.ufunc) -> FloatArray:
        """Return `function` (cos or sin) of each angle, rounded to fp32 as in transformers."""
        exponents = np.arange(0, self.rotary_dim, 2, dtype=np.float32) / np.float32(self.rotary_dim)
        inv_freq = 1 / (self.rope_theta ** exponents.astype(np.float64)).astype(np.float32)
        positions = np.arange(self.max_position, dtype=np.float32)
        scales = np.ones_like(positions)
        if yarn := self.yarn:
            length = yarn.original_max_position
            low = max(math.floor(self._find_correction_dim(length, yarn.beta_fast)), 0)
            high = math.ceil(self._find_correction_dim(length, yarn.beta_slow))
            high = min(high, self.rotary_dim - 1)
            ramp = ((np.arange(len(inv_freq)) - low) / max(high - low, 1e-3)).clip(0, 1)
            inv_freq = (inv_freq * (1 - ramp + ramp / yarn.factor)).astype(np.float32)
            scales += yarn.query_scaling_beta * np.log1p(positions // length)
        values = function(np.outer(positions, inv_freq).astype(np.float64))
        return np.asarray(values * scales[:, None], np.float32)

    def _find_correction_dim(self, length: int, rotation_count: float) -> float:
        """Return the frequency index that completes `rotation_count` rotations in `length`."""
        return (
            self.rotary_dim / 2 * math.log(length / (2 * math.pi * rotation_count), self.rope_theta)
        )
