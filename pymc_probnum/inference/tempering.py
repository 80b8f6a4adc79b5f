"""A model's posterior made easier to climb: given only its earliest data, or noisier ones."""

from typing import NamedTuple

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph import Variable
from pytensor.tensor import TensorVariable

from pymc_probnum.forward import unlabelled
from pymc_probnum.inputs import current_shape, current_value
from pymc_probnum.model_graph.coordinates import Coordinates
from pymc_probnum.model_graph.log_density import Terms, total
from pymc_probnum.model_graph.minibatch import has_minibatch
from pymc_probnum.model_graph.swap import inflated_variables, marks, reconnected


class Stage(NamedTuple):
    """One of a family of log-densities. By default, the posterior's own.

    Attributes:
        horizon: The share of the data that count, in order of time.
        widening: The factor that widens their noise.
    """

    horizon: float = 1
    widening: float = 1


def tempered_logp(coordinates: Coordinates, terms: Terms, stage: TensorVariable) -> TensorVariable:
    """The log-density at `stage`, a vector that holds a `Stage`."""
    model, horizon, widening = coordinates.model, stage[0], stage[1]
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
    return logp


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
