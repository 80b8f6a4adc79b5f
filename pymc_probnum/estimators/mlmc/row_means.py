"""The posterior means of many measurements, as estimates of them come in."""

import numpy as np


class RowMeans:
    """For each tolerance and measurement, the first estimate that met it, or else the latest.

    A few outliers would need more solves than all the rest. They may miss their tolerance, as
    long as their errors move the average of all by less than `error_budget`.
    """

    def __init__(self, count: int, tolerances: np.ndarray, error_budget: np.ndarray) -> None:
        self.tolerances, self.error_budget = tolerances, error_budget
        shape = (len(tolerances), count, tolerances.shape[1])
        self.value, self.error = np.full(shape, np.nan), np.full(shape, np.inf)
        self.met = np.zeros(shape[:2], bool)
        self.work = np.zeros(count, int)  # the points that each used for the last tolerance

    def offer(
        self, which: np.ndarray, value: np.ndarray, error: np.ndarray, sizes: np.ndarray
    ) -> None:
        """Record rules of these sizes. `value` and `error` are (rule, measurement, quantity)."""
        for i, tolerance in enumerate(self.tolerances):
            good = (error <= tolerance).all(axis=2)
            unmet = np.flatnonzero(~self.met[i, which])
            met = good.any(axis=0)[unmet]
            rule, rows = np.where(met, good.argmax(axis=0)[unmet], len(sizes) - 1), which[unmet]
            self.value[i, rows], self.error[i, rows] = value[rule, unmet], error[rule, unmet]
            self.met[i, rows] = met
        self.work[rows] = sizes[rule]

    def missed_error(self, which: np.ndarray) -> np.ndarray:
        """The most that the errors at these places move the average."""
        return self.error[-1, which].sum(axis=0) / len(self.work)

    def pending(self, which: np.ndarray) -> np.ndarray:
        return which[~self.met[-1, which]]
