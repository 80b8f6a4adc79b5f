"""The model's random variables: a parameter with its prior, and the measurements."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.dist_math import check_parameters
from pymc.distributions.distribution import SymbolicRandomVariable, _support_point
from pymc.logprob.abstract import _logprob
from pymc.logprob.transforms import Transform
from pytensor.tensor import TensorVariable
from pytensor.tensor.random.utils import normalize_size_param

from pymc_probnum.backends.native_op import NativeOp

from .formula import Formula, call, negative
from .gathering import function_of
from .priors import VALUE, ParameterPrior


class PriorQuantile(NativeOp):
    """From shares and a prior's numbers, to quantiles. One Op serves each kind of prior."""

    __props__ = ("kind",)

    def __init__(self, prior: ParameterPrior) -> None:
        self.kind = prior.family, prior.prior_scale, prior.scale

    def output_shapes(self, shapes: Sequence[Any]) -> list[tuple[Any, ...]]:
        return [tuple(shapes[0])]

    def evaluate(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        family, prior_scale, scale = self.kind
        lower, upper, *parameters = arrays[1].tolist()
        if family == "flat":
            raise NotImplementedError(
                "A parameter with an infinite bound and no prior cannot be drawn. Give it either."
            )
        prior = ParameterPrior(family, tuple(parameters), prior_scale, scale, lower, upper)
        return [np.asarray(prior.quantile(arrays[0]))]


class ParameterRV(SymbolicRandomVariable):
    """The prior's parameters are among its inputs only so that a model's summary shows them."""

    prior: ParameterPrior

    @classmethod
    def of(cls, prior: ParameterPrior, size: Any = None) -> TensorVariable:
        rng, size = pt.random.shared_rng(seed=None), normalize_size_param(size)
        ends = np.array([prior.lower, prior.upper] if prior.is_uniform else [0.0, 1.0])
        next_rng, draw = pt.random.uniform(*ends, size=size, rng=rng, return_next_rng=True)
        if not prior.is_uniform:
            numbers = np.array([prior.lower, prior.upper, *prior.parameters])
            draw = PriorQuantile(prior)(draw, numbers)
        shown = [pt.dscalar() for _ in prior.parameters]
        signature = f"[rng],[size]{',()' * len(shown)}->[rng],()"
        op = cls([rng, size, *shown], [next_rng, draw], extended_signature=signature)
        name = ("" if prior.prior_scale == prior.scale else prior.prior_scale).title()
        name += prior.family.title()
        op.prior, op._print_name = prior, (name, rf"\operatorname{{{name}}}")
        return op(rng, size, *np.array(prior.parameters))

    def rv_op(self, *shown: Any, size: Any = None, rng: Any = None) -> TensorVariable:
        return self.of(self.prior, size)


@_logprob.register(ParameterRV)
def _parameter_logp(op: ParameterRV, values: Any, *inputs: Any, **_: Any) -> TensorVariable:
    prior = op.prior
    is_inside = call(
        "multiply", call("less_equal", prior.lower, VALUE), call("less_equal", VALUE, prior.upper)
    )
    return function_of(values[0], call("where", is_inside, prior.log_density(), -math.inf))


@_support_point.register(ParameterRV)
def _parameter_start(op: ParameterRV, rv: TensorVariable, *inputs: Any) -> TensorVariable:
    start = pt.constant(op.prior.start, dtype=rv.dtype)
    return pt.full(inputs[1], start) if rv.ndim else start


class RangeTransform(Transform):
    """PyMC's interval transform, with one node for each direction and one for the Jacobian."""

    name = "interval"
    ndim_supp = 0

    def __init__(self, lower: float, upper: float) -> None:
        above, below = call("subtract", VALUE, lower), call("subtract", upper, VALUE)
        growth = call("exp", VALUE)
        self.formulas: tuple[Formula, Formula, Formula]
        if upper == math.inf:
            self.formulas = call("log", above), call("add", lower, growth), VALUE
        elif lower == -math.inf:
            self.formulas = call("log", below), call("subtract", upper, growth), VALUE
        else:
            # From the nearer end, so that nothing overflows and rounding never passes a bound.
            is_low = call("less", VALUE, 0.0)
            odds = call("exp", closeness := call("where", is_low, VALUE, negative(VALUE)))
            inset = call("divide", call("multiply", upper - lower, odds), call("add", 1.0, odds))
            inside = call("add", lower, inset), call("subtract", upper, inset)
            log_slope = closeness, call("multiply", -2.0, call("log1p", odds))
            self.formulas = (
                call("subtract", call("log", above), call("log", below)),
                call("where", is_low, *inside),
                call("add", math.log(upper - lower), *log_slope),
            )

    def forward(self, value: Any, *inputs: Any) -> TensorVariable:
        return function_of(value, self.formulas[0])

    def backward(self, value: Any, *inputs: Any) -> TensorVariable:
        return function_of(value, self.formulas[1])

    def log_jac_det(self, value: Any, *inputs: Any) -> TensorVariable:
        return function_of(value, self.formulas[2])


def parameter_variable(name: str, prior: ParameterPrior) -> TensorVariable:
    is_bounded = math.isfinite(prior.lower) or math.isfinite(prior.upper)
    transform = RangeTransform(prior.lower, prior.upper) if is_bounded else None
    model = pm.modelcontext(None)
    return model.register_rv(ParameterRV.of(prior), name, default_transform=transform)


def measured_variable(
    name: str, centre: Any, width: Any, is_log: np.ndarray, is_laplace: np.ndarray, **options: Any
) -> TensorVariable:
    """Each entry, or its logarithm, has a normal or a Laplace distribution."""
    if not (is_log.any() or is_laplace.any()):
        return pm.Normal(name, centre, width, **options)

    def either(mask: np.ndarray, a: Any, b: Any) -> Any:
        return a if mask.all() else pt.switch(mask, a, b) if mask.any() else b

    def draw(centre: Any, width: Any, size: Any) -> TensorVariable:
        errors = pm.Laplace.dist(0, width, size=size), pm.Normal.dist(0, width, size=size)
        value = centre + either(is_laplace, *errors)
        return either(is_log, pt.exp(value), value)

    def logp(value: Any, centre: Any, width: Any) -> TensorVariable:
        logarithm = pt.log(either(is_log, value, np.ones(len(is_log))))
        z = (either(is_log, logarithm, value) - centre) / width
        density = either(is_laplace, -abs(z) - math.log(2), -(z**2 + math.log(math.tau)) / 2)
        return check_parameters(density - pt.log(width) - logarithm, width > 0, msg="noise > 0")

    return pm.CustomDist(name, centre, width, dist=draw, logp=logp, class_name="Noise", **options)
