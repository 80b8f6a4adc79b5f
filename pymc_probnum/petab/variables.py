"""The model's random variables: a parameter with its prior, and the measurements."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.dist_math import check_parameters
from pymc.distributions.distribution import SymbolicRandomVariable, _support_point
from pymc.distributions.transforms import Interval
from pymc.logprob.abstract import _logprob
from pytensor.tensor import TensorVariable
from pytensor.tensor.random.utils import normalize_size_param

from pymc_probnum.backends.native_op import NativeOp

from .formula import call, tensor_evaluator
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
    extended_signature = "[rng],[size]->[rng],()"
    prior: ParameterPrior

    @classmethod
    def of(cls, prior: ParameterPrior, size: Any = None) -> TensorVariable:
        rng, size = pt.random.shared_rng(seed=None), normalize_size_param(size)
        ends = np.array([prior.lower, prior.upper] if prior.is_uniform else [0.0, 1.0])
        next_rng, draw = pt.random.uniform(*ends, size=size, rng=rng, return_next_rng=True)
        if not prior.is_uniform:
            numbers = np.array([prior.lower, prior.upper, *prior.parameters])
            draw = PriorQuantile(prior)(draw, numbers)
        op = cls(inputs=[rng, size], outputs=[next_rng, draw])
        op.prior, op._print_name = (
            prior,
            (prior.family.title(), rf"\operatorname{{{prior.family}}}"),
        )
        return op(rng, size)

    def rv_op(self, size: Any = None, rng: Any = None) -> TensorVariable:
        return self.of(self.prior, size)


@_logprob.register(ParameterRV)
def _parameter_logp(op: ParameterRV, values: Any, *inputs: Any, **_: Any) -> TensorVariable:
    prior = op.prior
    is_inside = call(
        "multiply", call("less_equal", prior.lower, VALUE), call("less_equal", VALUE, prior.upper)
    )
    return tensor_evaluator(lambda _: values[0])(
        call("where", is_inside, prior.log_density(), -math.inf)
    )


@_support_point.register(ParameterRV)
def _parameter_start(op: ParameterRV, rv: TensorVariable, *inputs: Any) -> TensorVariable:
    start = pt.constant(op.prior.start, dtype=rv.dtype)
    return pt.full(inputs[1], start) if rv.ndim else start


def parameter_variable(name: str, prior: ParameterPrior) -> TensorVariable:
    ends = [x if math.isfinite(x) else None for x in (prior.lower, prior.upper)]
    transform = None if ends == [None, None] else Interval(*ends)
    return pm.modelcontext(None).register_rv(
        ParameterRV.of(prior), name, default_transform=transform
    )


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

    return pm.CustomDist(name, centre, width, dist=draw, logp=logp, **options)
