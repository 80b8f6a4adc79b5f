"""The sparse-grid interpolant of a forward map, as a function in its own right."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from pymc_probnum.estimators.evaluations import Budget
from pymc_probnum.estimators.priors import Priors
from pymc_probnum.estimators.results import Estimate, shaped

from .criteria import InterpolationCriterion
from .grid import SparseGrid
from .probes import PROBES, outer_probes
from .refinement import AdaptiveGrid, Decay

TAIL_MASSES = (1e-2, 1e-3, 1e-4, 1e-5, 1e-6)


@dataclass(frozen=True, repr=False, eq=False)
class Surrogate(Estimate):
    """A polynomial stand-in for a forward map. Call it on parameters of shape `(..., dim)`.

    An array gives an array. A PyTensor tensor gives a differentiable tensor, for use in a PyMC
    model. `value` is the stand-in's prior mean, and `error` its root mean square error under the
    prior; outside the prior's range it is not valid.
    """

    _priors: Priors
    _grid: SparseGrid
    _surpluses: np.ndarray

    def __call__(self, parameters: Any) -> Any:
        parts = parameters if isinstance(parameters, list | tuple) else [parameters]
        shape, dim = np.shape(self.value), self._priors.dim
        if any(hasattr(part, "owner") for part in parts):
            from .surrogate_graph import interpolant

            return interpolant(self._priors, self._grid, self._surpluses, shape, parameters)
        x = np.atleast_1d(np.asarray(parameters, float))
        if x.shape[-1] != dim:
            raise ValueError(f"The parameters must have shape (..., {dim}), got {x.shape}.")
        t = self._priors.reference(x.reshape(-1, dim))
        return self._grid.interpolate(self._surpluses, t).reshape(x.shape[:-1] + shape)


def fit_surrogate(budget: Budget, decay: Decay, tolerance: float | np.ndarray) -> Surrogate:
    solves = budget.solves
    run = AdaptiveGrid(budget, solves.priors.rules, decay)
    # A mean square error can lie mostly in the tails, so they are probed at several depths.
    outer, masses = outer_probes(run.grid.rules, TAIL_MASSES)
    if budget.left > 4 * (PROBES + len(outer)):
        run.probe()
        run.probe_outer(outer, masses)
    criterion = InterpolationCriterion(lambda values: solves.unpack(values)[0] / tolerance)
    outcome, grid = run.advance(criterion, budget.left), run.grid
    surpluses = grid.surpluses(solves.unpack(run.values)[0])
    return Surrogate(
        shaped(grid.integrate(surpluses), solves.shapes[0]),
        shaped(np.sqrt(outcome.error) * tolerance, solves.shapes[0]),
        budget.evaluations,
        outcome.converged,
        outcome.status.value,
        solves.priors,
        grid,
        surpluses,
    )
