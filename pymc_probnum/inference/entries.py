"""What a search knows of each entry of a model's vector before it sees the data."""

import contextlib
import math
from collections.abc import Iterator
from itertools import permutations
from typing import Any

import numpy as np
from pytensor.graph import Variable
from pytensor.scalar import Mul
from pytensor.tensor.elemwise import Elemwise

from pymc_probnum.forward import unlabelled
from pymc_probnum.inputs import current_shape
from pymc_probnum.model_graph.coordinates import Coordinates, is_discrete
from pymc_probnum.model_graph.evaluate import sampler
from pymc_probnum.model_graph.rewrite import free_parents, random_parents
from pymc_probnum.model_graph.swap import inflated_variables, marks, nodes_of

_DRAWS = 128
_COLLAPSED = 10  # widths of the prior


class Entries:
    """The prior's draws and widths, and the part that each entry plays.

    Attributes:
        initial: The model's initial point.
        points: Draws of the prior.
        centres: Their medians.
        scales: The prior's width along each continuous entry, and 0 along a discrete one.
        is_count: Which entries are discrete.
        is_upper: Which belong to a parameter of another variable's prior. A hierarchy's density
            is unbounded as its spread shrinks, so these move separately.
        is_lower: Which have such a prior.
        is_bounded: Which have a transform.
        is_scale: Which are the spreads of a hierarchy that is not centred.
        is_nuisance: Which no forward model depends on, as for a noise level.
    """

    def __init__(self, coordinates: Coordinates, random_seed: Any) -> None:
        model, variables = coordinates.model, coordinates.variables
        self.rng = np.random.default_rng(random_seed)
        parents = {
            rv: set(random_parents(model, rv.owner.inputs)).intersection(variables)
            for rv in variables
        }
        self.is_count = coordinates.mask(filter(is_discrete, variables))
        self.is_upper = coordinates.mask(set().union(*parents.values())) & ~self.is_count
        self.is_lower = coordinates.mask(rv for rv in variables if parents[rv])
        self.is_scale = coordinates.mask(_scales_of_effects(coordinates))
        solved = [node.inputs[0] for node in marks(model)] + [
            x for rv in inflated_variables(model) for x in rv.owner.inputs
        ]
        read = set(free_parents(model, solved)).intersection(variables) if solved else variables
        self.is_nuisance = ~(coordinates.mask(read) | self.is_upper | self.is_count)
        n_data = sum(
            math.prod(current_shape(unlabelled(model.rvs_to_values[rv])) or ())
            for rv in model.observed_RVs
        )
        bounded = [rv for rv in variables if model.rvs_to_transforms[rv] is not None]
        self.is_bounded = coordinates.mask(bounded)
        self._can_collapse = self.is_bounded & (0 < n_data < coordinates.size)

        point = dict(zip(model.free_RVs, model.initial_point(0).values(), strict=True))
        self.initial = np.concatenate([point[rv].ravel() for rv in variables]).astype(float)
        self.initial[~np.isfinite(self.initial)] = 0  # as for ordered variables with no `initval`
        self._draw = sampler([coordinates.of_variables()], self.rng)
        self.points = np.array([self.draw() for _ in range(_DRAWS)])
        low, self.centres, high = np.quantile(self.points, [0.16, 0.5, 0.84], axis=0)
        self.scales = np.where(high > low, (high - low) / 2, 1) * ~self.is_count

    def draw(self) -> np.ndarray:
        """From the prior, or where there is no such draw, about the initial point."""
        jittered = self.initial + self.rng.uniform(-2, 2, len(self.initial))
        jittered = np.where(self.is_count, jittered.round(), jittered)
        # A prior may be improper or have only a log-density, and NumPy refuses NaN parameters.
        with contextlib.suppress(NotImplementedError, ValueError):
            drawn = self._draw()[0]
            return np.where(np.isfinite(drawn), drawn, jittered)
        return jittered

    def notice_collapse(self, x: np.ndarray) -> bool:
        """Whether a noise level has run to zero at `x`. It then counts as a hierarchy's spread.

        With more unknowns than data the fit can be exact, and the density there has no bound.
        """
        has_collapsed = x < self.centres - _COLLAPSED * self.scales
        has_collapsed &= self._can_collapse & ~(self.is_upper | self.is_lower)
        self.is_upper |= has_collapsed
        self.is_nuisance &= ~has_collapsed
        return bool(has_collapsed.any())


def _scales_of_effects(coordinates: Coordinates) -> Iterator[Variable]:
    """The bounded variables by which a larger, unbounded one is multiplied."""
    model, sizes = coordinates.model, {rv: math.prod(x) for rv, x in coordinates.shapes.items()}
    for node in nodes_of(Elemwise, model.observed_RVs + model.potentials):
        if isinstance(node.op.scalar_op, Mul):
            factors = [random_parents(model, [x]) for x in node.inputs]
            alone = [x[0] for x in factors if len(x) == 1 and x[0] in sizes]
            for scale, effects in permutations(alone, 2):
                bounded = [model.rvs_to_transforms[rv] is not None for rv in (scale, effects)]
                if bounded == [True, False] and sizes[scale] < sizes[effects]:
                    yield scale
