"""Type aliases for the numpy arrays that modules exchange."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
FloatArray = NDArray[np.float32]
IndexArray = NDArray[np.int64]
