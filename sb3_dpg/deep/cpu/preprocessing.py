"""The kernels' equivalent of an `ObservationPreprocessor` and a flattening features extractor."""

from typing import Any

import numpy as np

from sb3_dpg.common.observations import Flattener
from sb3_dpg.deep.cpu import kernels
from sb3_dpg.deep.cpu.eligibility import as_numpy
from sb3_dpg.deep.preprocessing import ObservationPreprocessor
from sb3_dpg.jit.simd import allocate_aligned
from sb3_dpg.jit.task_graph import KernelNode, TaskGraph


class FusedPreprocessor:
    """Converts observations to features, at a fixed batch size.

    :ivar inputs: The flattened observations, shape (batch_size, n_features). Float32 would round away small deviations.
    :ivar features: The output of `graph`, of the same shape.
    """

    def __init__(self, flattener: Flattener, preprocessor: ObservationPreprocessor, batch_size: int) -> None:
        self._flattener = flattener
        self.inputs, self.features = (
            np.zeros((batch_size, flattener.size)),
            allocate_aligned(batch_size, flattener.size),
        )
        stats_columns = np.full(flattener.size, -1)
        for key, columns in preprocessor.columns.items():
            stats_columns[flattener.encoders[key].columns] = range(columns.start, columns.stop)
        running_stats = as_numpy(preprocessor.running_stats) if preprocessor.columns else np.zeros((3, 0))
        operands = kernels.StandardizeOperands(
            running_stats, stats_columns, np.zeros((3, flattener.size)), self.inputs, self.features
        )
        self.graph = TaskGraph([KernelNode(kernels.standardize, operands)])

    def write_inputs(self, observations: Any, n_rows: int) -> None:
        """Flatten `n_rows` observations into `inputs`, whose other rows keep their values."""
        self._flattener.write(observations, self.inputs[:n_rows])
