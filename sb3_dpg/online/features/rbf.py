"""Gaussian radial basis functions on a regular grid, normalized to sum to 1."""

import numpy as np

from sb3_dpg.common import validation
from sb3_dpg.jit.compilation import kernel
from sb3_dpg.online.features.feature_map import FeatureMap, check_feature_memory


def build(type_index: int, categorical: np.ndarray, *, n_centers: int = 7, width: float = 0.6) -> FeatureMap:
    """Build a radial basis.

    :param n_centers: Number of centers along each input.
    :param width: Standard deviation of each Gaussian, in units of the distance between adjacent centers.
    """
    n_centers, width = validation.check_int("n_centers", n_centers, 2), validation.check_float("width", width, 0.05)
    size = n_centers ** len(categorical)
    check_feature_memory("A radial basis", size, 64, "Reduce n_centers, or use features='tiles' or MlpPolicy.")
    return FeatureMap(
        type_index=type_index,
        size=size,
        n_active=size,
        on_unit_cube=True,
        rbf_inv_std=(n_centers - 1) / width,
        rbf_centers=np.linspace(0, 1, n_centers, dtype=np.float32),
        rbf_activations=np.zeros(n_centers, np.float32),
    )


@kernel
def encode(feature_map: FeatureMap, inputs: np.ndarray, indices: np.ndarray, values: np.ndarray) -> None:
    """Write the Kronecker product of each input's normalized 1-D activations to `values`."""
    centers, activations = feature_map.rbf_centers, feature_map.rbf_activations
    values[0], block_size = 1.0, 1
    for axis in range(len(inputs)):
        total = 0.0
        for center in range(len(centers)):
            activation = np.exp(-0.5 * ((inputs[axis] - centers[center]) * feature_map.rbf_inv_std) ** 2)
            activations[center] = activation if activation > 1e-23 else 0.0
            total += activation
        for center in range(len(centers) - 1, -1, -1):  # block 0 is the source, so it is overwritten last
            factor, block = np.float32(activations[center] / total), values[center * block_size :]
            for feature in range(block_size):
                value = values[feature] * factor
                block[feature] = value if value > 1e-12 else 0.0  # avoids slow denormal arithmetic
        block_size *= len(centers)
