"""Implicit Euler steps, extrapolated to a higher order: an evolving model's reference in time.

Unlike the midpoint rule, they damp what a graded mesh or a rough start excites.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable

from pymc_probnum.ode.methods import ImplicitEuler

from .time_grid import TimeGrid

# From a method's rule, a grid and `projects`, to the field at each node.
type States = Callable[[ImplicitEuler, TimeGrid, bool], TensorVariable]


@dataclass(frozen=True)
class Extrapolation:
    """Runs with each step split into `substeps` times 1, 2, ..., `order` parts.

    Attributes:
        order: That of the result.
        substeps: See above.
        projects: Whether the initial field enters by its integrals, not by its nodal values.
        switches: The times at which the data jump. A step across one takes their mean.
    """

    order: int
    substeps: int
    projects: bool
    switches: tuple[float, ...]

    def fields(self, states_by: States, grid: TimeGrid, times: np.ndarray) -> TensorVariable:
        """The field, with a row for each of `times`."""
        counts, terms = np.arange(1, self.order + 1), []
        for count in counts:
            finer = replace(grid, switches=self.switches).split(self.substeps * int(count))
            states = states_by(ImplicitEuler(step=finer.lengths[0]), finer, self.projects)
            others = counts[counts != count]  # Lagrange's polynomial in the step, at 0
            weight = np.prod(count / (count - others))
            terms.append(weight * finer.interpolated(states, times, self.order))
        return pt.add(*terms)
