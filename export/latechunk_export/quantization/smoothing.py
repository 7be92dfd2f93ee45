"""SmoothQuant: per-channel factors that migrate activation outliers into the weights."""

import numpy as np

from latechunk.utils.array_types import FloatArray


def compute_smoothing(weight: FloatArray, input_squares: FloatArray) -> FloatArray:
    """Return the signed factor that divides each input channel and multiplies its weights.

    Args:
        weight: The matrix, as `[out_features, in_features]`.
        input_squares: Each input channel's sum of squares over the calibration tokens.
    """
    ratio = _clamp_squares(input_squares) / _clamp_squares(np.einsum("oc,oc->c", weight, weight))
    smoothing: FloatArray = (ratio / np.median(ratio)) ** np.float32(0.25)
    # Without random signs, the rotation would concentrate a common offset in one channel.
    smoothing *= np.random.default_rng(0).choice(np.array([-1, 1], np.float32), len(smoothing))
    return smoothing


def _clamp_squares(squares: FloatArray) -> FloatArray:
    """Bound the factor of a channel that is inactive on the calibration set."""
    return np.asarray(np.maximum(squares, 1e-3 * np.median(squares) + 1e-20), np.float32)
