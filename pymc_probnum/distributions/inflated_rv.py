"""The random variable of `InflatedNormal`, and the log-density that PyMC gets from it."""

import traceback
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np
import pytensor
import pytensor.tensor as pt
from pymc.distributions.shape_utils import maybe_resize
from pymc.logprob.abstract import _logcdf, _logprob
from pytensor.graph import Constant, Variable
from pytensor.graph.fg import FrozenFunctionGraph
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor import TensorVariable

from .forward_rv import ForwardRV, ends_in
from .observation import Observation

# PyMC has one hook for a log-density, and takes its terms to be independent. Ours are not, so
# the callers that use single terms need other ones, and the stack is the only sign of who calls.
_MIXTURE = ("pymc.distributions.mixture", "mixture_logprob")
_LOG_LIKELIHOOD = [
    ("pymc.stats.log_density", "compute_log_likelihood"),
    ("pymc.sampling.jax", "_get_log_likelihood"),
]


class InflatedNormalRV(ForwardRV):
    name = "inflated_normal"
    _print_name = ("InflatedNormal", r"\operatorname{InflatedNormal}")

    law: Observation

    # Draws do not show all that the density depends on, such as the span of the data.
    def __eq__(self, other: Any) -> bool:
        return super().__eq__(other) and self.law.logp_graph == other.law.logp_graph

    def __hash__(self) -> int:
        return hash(self.law.logp_graph)


@_logprob.register(InflatedNormalRV)
def _logp(
    op: InflatedNormalRV,
    values: Sequence[TensorVariable],
    rng: Variable,
    size: TensorVariable,
    *inputs: Variable,
    **options: Any,
) -> TensorVariable:
    (value,), callers, law = values, _callers(), op.law
    _require_measured_shape(law, value)
    # Only a model passes `use_jacobian`. A user's own logp might sum the terms, or not.
    is_direct = "use_jacobian" in options
    if is_direct and _MIXTURE not in callers and (near := law.near(value)) is not law:
        given = dict(zip(law.parameters, inputs, strict=True))  # the data came from pm.observe
        law, inputs = near, tuple(given.get(x, x) for x in near.parameters)
    if _MIXTURE in callers:  # it chooses a component for each whole draw
        joint = _sequential(law, value, inputs).sum(axis=tuple(range(-op.ndim_supp, 0)))
        return maybe_resize(joint, size).astype(pytensor.config.floatX)
    if callers.isdisjoint(_LOG_LIKELIHOOD):
        terms = _sequential(law, value, inputs)
    else:
        terms = _held_out(law, value, inputs, is_direct)
    if size.type.shape != (0,):
        terms = maybe_resize(terms, pt.stack([*size, *terms.shape[terms.ndim - op.ndim_supp :]]))
    return terms.astype(pytensor.config.floatX)


@_logcdf.register(InflatedNormalRV)
def _no_logcdf(op: InflatedNormalRV, *inputs: Any) -> NoReturn:
    raise NotImplementedError(
        "InflatedNormal has no distribution function, since the solver's error ties its entries "
        "together. To censor or truncate, give a RandomSolution to pm.Normal.dist."
    )


def _callers() -> set[tuple[str | None, str]]:
    frames = (frame for frame, _ in traceback.walk_stack(None))
    return {(frame.f_globals.get("__name__"), frame.f_code.co_name) for frame in frames}


def _require_measured_shape(law: Observation, value: TensorVariable) -> None:
    given, needed = value.type.shape, law.mean.type.shape
    if not ends_in(given, needed):
        raise ValueError(
            f"The value has shape {given}, but must end in {needed}, which the model measures. "
            "Values that differ by row reach `observe` through `per_row`."
        )


def _sequential(
    law: Observation, value: TensorVariable, inputs: Sequence[Variable]
) -> TensorVariable:
    if isinstance(value, Constant) and np.isnan(value.data).any():
        # A forward model may have to know the gaps when its graph is built.
        return _connected(law, law.logp, value, inputs)
    return law.for_each_replicate(lambda one: law.logp_graph.bind([one, *inputs])[0], value)


def _held_out(
    law: Observation, value: TensorVariable, inputs: Sequence[Variable], is_direct: bool
) -> TensorVariable:
    """PyMC derives every variable's terms, even for a few of them, so refusals wait until run."""
    if is_direct:
        terms, is_valid = _connected(law, law.held_out_logp, value, inputs), ~pt.isnan(value).any()
        advice = "its data have gaps, which az.loo would count. Use pmp.compute_log_likelihood."
    else:
        terms, is_valid = _sequential(law, value, inputs), pt.constant(False)
        advice = "it is inside another log-density. Observe the InflatedNormal itself."
    message = f"pm.compute_log_likelihood cannot give this InflatedNormal's terms: {advice}"
    return CheckAndRaise(ValueError, message)(pt.switch(is_valid, terms, np.nan), is_valid)


def _connected(
    law: Observation,
    density: Callable[[TensorVariable], TensorVariable],
    value: TensorVariable,
    inputs: Sequence[Variable],
) -> TensorVariable:
    """`density(value)`, reading `inputs` in place of the law's parameters."""
    data = value if isinstance(value, Constant) else value.type()
    graph = FrozenFunctionGraph.from_io([data, *law.parameters], [density(data)])
    return graph.bind([value, *inputs])[0]
