"""The unknown noise levels of a model: which data each one scales, and its part in the quantity."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph import Variable
from scipy.special import ndtr

from pymc_probnum.estimators.unknown_noise import UnknownScale
from pymc_probnum.model_graph.coordinates import Coordinates
from pymc_probnum.model_graph.evaluate import batched

type RowMap = Callable[[np.ndarray], np.ndarray]

BATCH = 4096


def trial_points(priors: Sequence[Any]) -> np.ndarray:
    """Three rows of ordinary values, at which to find out how a graph depends on them."""
    with np.errstate(all="ignore"):
        points = np.array([prior.ppf([0.6, 0.75, 0.9]) for prior in priors]).T
    # A vague prior such as Gamma(0.001, 0.001) has quantiles near the ends of floating point.
    is_extreme = ~((np.abs(points) > 1e-30) & (np.abs(points) < 1e30)).all(axis=0)
    return np.where(is_extreme, [[1.0], [1.5], [2.5]], points)


def of_rows(model: pm.Model, coordinates: Coordinates, graph: Variable) -> RowMap:
    """The flattened `graph`, which reads only these coordinates, at each row of an array."""
    function = batched(model, [graph.ravel()], batch_size=BATCH)

    def evaluate(rows: np.ndarray) -> np.ndarray:
        draws = {
            rv: rows[:, part].reshape(len(rows), *coordinates.shapes[rv])
            for rv, part in coordinates.slices.items()
        }
        return function(draws)[0]

    return evaluate


class NoiseLevels:
    """The parameters theta on which only the noise depends.

    Each standard deviation must be a constant, times a monotone function of at most one of them.

    Args:
        priors: One for each theta.
        labels: Their names.
        deviations: Maps rows of theta to some standard deviations.
        source: For each datum, its column among those.
    """

    def __init__(
        self, priors: list[Any], labels: list[str], deviations: RowMap, source: np.ndarray
    ) -> None:
        self.priors, self.labels = priors, labels
        self.deviations, self.source = deviations, source
        self.points = trial_points(priors)
        self.reference = self.points[0]

    def scales(self, quantities: list[RowMap]) -> tuple[np.ndarray, list[UnknownScale]]:
        """Each datum's fixed factor, and the unknown ones.

        `quantities` map rows of theta to the quantity of interest, at a few values of the other
        parameters. The list is empty if it does not depend on theta.
        """
        factors = self.deviations(self.reference[None])[0]
        if not (factors > 0).all():
            raise ValueError(
                f"The noise is not positive where {self.labels} are {self.reference.tolist()}. "
                "Give it a positive prior, such as pm.HalfNormal."
            )
        scales, taken, fixed = [], np.zeros(len(factors), bool), factors.copy()
        for k, prior in enumerate(self.priors):
            ratios = self._along(self.deviations, k, self.points[1:, k]) / factors
            moved = (ratios != 1).any(axis=0)
            first = int(moved.argmax())
            if (moved & taken).any() or not np.allclose(
                ratios[:, moved].T, ratios[:, first], 1e-12
            ):
                raise ValueError(
                    f"The noise depends on {self.labels[k]!r} other than as a common factor. Each "
                    "standard deviation must be a constant times a function of one unknown, as in "
                    "sigma * weights or sigma[group]. For other noise use pm.sample."
                )
            self._require_monotone(k, first)
            taken |= moved
            fixed[moved] /= factors[first]
            places = self._places(quantities[0], k) if quantities else []
            function = partial(self._moments, k, first, quantities[:1] if places else [], places)
            scales.append(UnknownScale(prior, moved[self.source], function, tuple(places)))
        self._require_additive(quantities)
        return fixed[self.source], scales

    def _moments(
        self, k: int, first: int, quantities: list[RowMap], places: list[int], theta: np.ndarray
    ) -> np.ndarray:
        terms = [self._term(quantity, k, theta)[:, places] for quantity in quantities]
        return np.column_stack([self._along(self.deviations, k, theta)[:, first], *terms])

    def _along(self, function: RowMap, k: int, theta: np.ndarray) -> np.ndarray:
        """With these values of one parameter, and the others at the reference."""
        rows = np.tile(self.reference, (len(theta), 1))
        rows[:, k] = theta
        return function(rows)

    def _term(self, quantity: RowMap, k: int, theta: np.ndarray) -> np.ndarray:
        values = self._along(quantity, k, np.r_[self.reference[k], theta])
        return values[1:] - values[0]

    @np.errstate(all="ignore")
    def _range(self, k: int) -> np.ndarray:
        theta = np.sort(np.r_[self.priors[k].ppf(ndtr(np.linspace(-6, 6, 49))), self.points[:, k]])
        return theta[np.isfinite(theta)]

    @np.errstate(all="ignore")
    def _places(self, quantity: RowMap, k: int) -> list[int]:
        terms = self._term(quantity, k, self._range(k))
        return np.flatnonzero((np.abs(terms) > 0).any(axis=0)).tolist()

    @np.errstate(all="ignore")
    def _require_monotone(self, k: int, first: int) -> None:
        changes = np.diff(self._along(self.deviations, k, self._range(k))[:, first])
        if (changes > 0).any() and (changes < 0).any():
            raise ValueError(
                f"The noise both rises and falls with {self.labels[k]!r}. Give the standard "
                "deviation a positive prior of its own, such as pm.HalfNormal."
            )

    def _require_additive(self, quantities: list[RowMap]) -> None:
        for quantity in quantities:
            base, *others = quantity(self.points)
            terms = sum(
                self._term(quantities[0], k, theta) for k, theta in enumerate(self.points[1:].T)
            )
            if not np.allclose(others, base + terms, rtol=1e-10, atol=1e-12 * np.abs(base)):
                raise ValueError(
                    f"An entry of qoi mixes the noise's parameters {self.labels} with each other"
                    " or with the forward map's. It may be a sum of a function of each, such as "
                    "mu**2 + sigma**2, but not a product. For that use pm.sample."
                )


def at_point(coordinates: Coordinates, point: np.ndarray) -> dict[Variable, Variable]:
    """Constants to put in place of the variables."""
    return {
        rv: rv.type.filter_variable(
            pt.constant(point[part].reshape(coordinates.shapes[rv]).astype(rv.dtype))
        )
        for rv, part in coordinates.slices.items()
    }
