"""The random variable of `InflatedNormal`, and its log-density."""

from typing import Any

import numpy as np
import pytensor
import pytensor.tensor as pt
from pymc.distributions.distribution import SymbolicRandomVariable, _support_point
from pymc.distributions.shape_utils import _change_dist_size
from pymc.logprob.abstract import _logprob
from pytensor.graph import Apply, Constant, Variable, ancestors, vectorize_graph
from pytensor.graph.fg import FrozenFunctionGraph
from pytensor.tensor import TensorVariable

from pymc_probnum.forward import Randomisable, parameters_of
from pymc_probnum.inputs import model_in_context

from .forward_rv import as_size
from .observation import Observation


class InflatedNormalRV(SymbolicRandomVariable):
    """The random variable of an `Observation`. Its inputs are a generator and the parameters."""

    name = "inflated_normal"
    ndim_supp = 0  # the log-density has a term for each entry
    default_output = 1
    _print_name = ("InflatedNormal", r"\operatorname{InflatedNormal}")

    observation: Observation
    parameters: tuple[Variable, ...]  # as `observation` knows them; the node's last inputs
    log_terms: FrozenFunctionGraph  # of the value and the parameters
    mean: FrozenFunctionGraph  # of the parameters

    def __eq__(self, other: object) -> bool:
        return self is other or (
            isinstance(other, InflatedNormalRV)
            and self.log_terms == other.log_terms
            and super().__eq__(other)
        )

    def __hash__(self) -> int:
        return hash(self.log_terms)

    def update(self, node: Apply) -> dict[Variable, Variable]:
        return {node.inputs[0]: node.outputs[0]}


def _model_variables(forward: Randomisable, outputs: list[TensorVariable]) -> list[Variable]:
    """The variables through which the rest of the model enters `outputs`."""
    # `sigma` or the noise may read a Deterministic that is younger than the forward model.
    model = model_in_context()
    named = () if model is None else model.named_vars.values()
    boundary = {*parameters_of(forward, outputs), *named}
    reached = ancestors(outputs, blockers=boundary)
    return [var for var in reached if var in boundary and not isinstance(var, Constant)]


def random_variable(observation: Observation, size: tuple[int, ...]) -> TensorVariable:
    mean = observation.mean()
    value = pt.tensor(dtype="float64", shape=mean.type.shape)
    log_terms = observation.logp(value)
    parameters = [
        var for var in _model_variables(observation.forward, [mean, log_terms]) if var is not value
    ]
    rng = pytensor.shared(np.random.default_rng())
    next_rng, draw = observation.draw(rng, size)
    op = InflatedNormalRV([rng, *parameters], [next_rng, draw.astype(pytensor.config.floatX)])
    op.observation, op.parameters = observation, tuple(parameters)
    op.log_terms = FrozenFunctionGraph.from_io([value, *parameters], [log_terms])
    op.mean = FrozenFunctionGraph.from_io(parameters, [mean])
    return op(rng, *parameters)


@_logprob.register(InflatedNormalRV)
def _logp(
    op: InflatedNormalRV, values: list[TensorVariable], rng: Variable, *parameters: Any, **_: Any
) -> TensorVariable:
    value, single = values[0].astype("float64"), op.log_terms.inputs[0].type()
    (terms,) = op.log_terms.bind([single, *parameters])
    return vectorize_graph(terms, {single: value}).astype(pytensor.config.floatX)


@_support_point.register(InflatedNormalRV)
def _centre(
    op: InflatedNormalRV, rv: TensorVariable, rng: Variable, *parameters: Any
) -> TensorVariable:
    return pt.full_like(rv, op.mean.bind(parameters)[0])


@_change_dist_size.register(InflatedNormalRV)
def _resize(op: InflatedNormalRV, rv: TensorVariable, size: Any, expand: bool) -> TensorVariable:
    batch = rv.type.shape[: rv.ndim - op.mean.outputs[0].ndim] if expand else ()
    return random_variable(op.observation, (*as_size(size), *batch))
