"""The map from an agent's action to a position that can be exactly 0."""

import numpy as np

from sb3_dpg.jit.compilation import kernel


@kernel
def apply_dead_zone(action: float, width: float) -> float:
    """Map an action in [-1, 1] onto [-1, 1]: to 0 if |action| <= `width`, and linearly beyond that."""
    return np.sign(action) * np.maximum(np.abs(action) - width, 0.0) / (1 - width)
