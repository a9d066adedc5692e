"""Utilization of a run, from the measured runs that are most like it."""

import numpy as np

from gputelemetry.core.arrays import Floats

LEAST_RUNS = 4


class Neighbours:
    """A mean over the nearest runs, weighted by closeness. Utilization saturates, so no line would fit it.

    `error` is the mean absolute error when each run is estimated from the others.
    """

    def __init__(self, features: Floats, values: Floats) -> None:
        from scipy.spatial import KDTree

        # Sizes span orders of magnitude, and each should count alike.
        logarithms = np.log(features)
        self._scale = np.where(np.ptp(logarithms, axis=0) > 0, logarithms.std(axis=0), 1)
        self._tree, self._values = KDTree(logarithms / self._scale), values
        self._count = int(np.clip(len(values) // 10, 2, 5))
        self.error = float(np.abs(self.predict(features, skip=1) - values).mean())

    def predict(self, features: Floats, skip: int = 0) -> Floats:
        """`skip` leaves out the nearest: for a fitted run, that is the run itself."""
        distances, rows = self._tree.query(np.log(features) / self._scale, range(1 + skip, 1 + skip + self._count))
        estimates: Floats = np.average(self._values[rows], axis=1, weights=1 / (distances + 1e-12))
        return estimates
