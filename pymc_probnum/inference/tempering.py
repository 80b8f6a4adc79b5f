"""A model's posterior made easier to climb: given only its earliest data, or noisier ones."""

from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph import Variable
from pytensor.tensor import TensorVariable

from pymc_probnum.forward import unlabelled
from pymc_probnum.inputs import current_shape, current_value
from pymc_probnum.model_graph.coordinates import Coordinates, is_discrete
from pymc_probnum.model_graph.log_density import Terms, compile_gradient, total
from pymc_probnum.model_graph.minibatch import has_minibatch
from pymc_probnum.model_graph.swap import inflated_variables, marks, reconnected

from .lbfgs import Density, with_data


class Tempered:
    """A family of log-densities of one vector, compiled once."""

    def __init__(self, coordinates: Coordinates, terms: Terms, mode: Any) -> None:
        model, stage = coordinates.model, pt.tensor("stage", dtype="float64", shape=(2,))
        horizon, widening = stage[0], stage[1]
        logp, shares = total(terms, coordinates.variables + model.potentials), _time_shares(model)
        for rv in model.observed_RVs:
            data = unlabelled(model.rvs_to_values[rv])
            term = terms[rv] / widening**2
            if rv in inflated_variables(model):
                term = _widened(rv, data, widening)
            share = shares.get((current_shape(data) or ())[:1])
            if share is not None and term.ndim and not has_minibatch([rv, data]):
                term = pt.switch(pt.shape_padright(share, term.ndim - 1) <= horizon, term, 0.0)
            logp += term.sum()
        self._function = compile_gradient(coordinates, logp, [stage], mode)
        self._has_discrete = any(map(is_discrete, coordinates.variables))

    def __call__(self, horizon: float = 1, widening: float = 1) -> Density:
        """Given this share of the data, in order of time, with their noise widened by a factor."""
        density = with_data(self._function, np.array([horizon, widening], float))

        def guarded(x: np.ndarray) -> tuple[float, np.ndarray]:
            try:
                return density(x)
            except IndexError:  # a discrete variable that is an index has left its support
                return -np.inf, np.zeros_like(x)

        return guarded if self._has_discrete else density


def _widened(rv: Variable, data: TensorVariable, widening: TensorVariable) -> TensorVariable:
    """An `InflatedNormal`'s terms with a wider `sigma`, which also frees its path from the data."""
    seen = rv.owner.op.law
    return reconnected([seen.widened(widening).logp(data)], rv.owner)[0]


def _time_shares(model: pm.Model) -> dict[tuple[int, ...], TensorVariable]:
    """By the shape of a forward model's times: for each time, the share that come before it."""
    shares: dict[tuple[int, ...], TensorVariable] = {}
    for node in marks(model):
        if (times := node.op.forward.output_times()) is not None:
            times = current_value(reconnected([times], node)[0])
        if times is not None and times.ndim == 1:
            earlier = np.searchsorted(np.sort(times), times)
            shares.setdefault(times.shape, pt.constant(earlier / len(times)))
    return shares
