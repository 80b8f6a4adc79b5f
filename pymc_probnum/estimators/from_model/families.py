"""PyMC's distributions as SciPy's."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.truncated import TruncatedRV
from pytensor.graph import Variable
from pytensor.xtensor.shape import Transpose
from pytensor.xtensor.type import XTensorVariable
from scipy import stats

from pymc_probnum.forward import unlabelled
from pymc_probnum.inputs import current_shape, current_value
from pymc_probnum.model_graph.rewrite import random_parents


class Restricted(stats.rv_continuous):
    """The frozen distribution `base`, given that it lies between `a` and `b`."""

    def __init__(self, base: Any, **options: Any) -> None:
        super().__init__(**options)
        self.base = base
        # The smaller of the two tail probabilities keeps its precision.
        self.below, self.above = base.cdf([self.a, self.b]), base.sf([self.a, self.b])
        self.is_upper = self.below[0] > 0.5
        self.mass = float(np.ptp(self.above if self.is_upper else self.below))

    def _updated_ctor_param(self) -> dict[str, Any]:
        return super()._updated_ctor_param() | {"base": self.base}  # SciPy freezes by a copy

    def _logpdf(self, x: np.ndarray) -> np.ndarray:
        return self.base.logpdf(x) - np.log(self.mass)

    def _pdf(self, x: np.ndarray) -> np.ndarray:
        return self.base.pdf(x) / self.mass

    def _cdf(self, x: np.ndarray) -> np.ndarray:
        if self.is_upper:
            return (self.above[0] - self.base.sf(x)) / self.mass
        return (self.base.cdf(x) - self.below[0]) / self.mass

    def _ppf(self, q: np.ndarray) -> np.ndarray:
        if self.is_upper:
            return self.base.isf(self.above[0] - q * self.mass)
        return self.base.ppf(self.below[0] + q * self.mass)


def restricted(base: Any, lower: float, upper: float) -> Any:
    low, high = base.support()
    return Restricted(base, a=max(low, lower), b=min(high, upper), name="truncated")()


# By the name of PyMC's Op, from that Op's parameters.
PRIORS: dict[str, Callable[..., Any]] = {
    "asymmetriclaplace": lambda b, kappa, mu: stats.laplace_asymmetric(kappa, mu, 1 / b),
    "beta": stats.beta,
    "cauchy": stats.cauchy,
    "exgaussian": lambda mu, sigma, nu: stats.exponnorm(nu / sigma, mu, sigma),
    "exponential": lambda scale: stats.expon(scale=scale),
    "gamma": lambda shape, scale: stats.gamma(shape, scale=scale),
    "gumbel": stats.gumbel_r,
    "halfcauchy": lambda scale: stats.halfcauchy(scale=scale),
    "halfnormal": stats.halfnorm,
    "halfstudentt": lambda nu, sigma: restricted(stats.t(nu, 0, sigma), 0, np.inf),
    "invgamma": lambda shape, scale: stats.invgamma(shape, scale=scale),
    "laplace": stats.laplace,
    "logistic": stats.logistic,
    "lognormal": lambda mu, sigma: stats.lognorm(sigma, scale=np.exp(mu)),
    "moyal": stats.moyal,
    "normal": stats.norm,
    "pareto": lambda shape, scale: stats.pareto(shape, scale=scale),
    "rice": lambda b, sigma: stats.rice(b, scale=sigma),
    "skewnormal": lambda mu, sigma, alpha: stats.skewnorm(alpha, mu, sigma),
    "skewstudentt": stats.jf_skew_t,
    "t": stats.t,
    "triangular": lambda a, mode, b: stats.triang((mode - a) / (b - a), a, b - a),
    "truncated_normal": lambda m, s, a, b: stats.truncnorm((a - m) / s, (b - m) / s, m, s),
    "uniform": lambda low, high: stats.uniform(low, high - low),
    "wald": lambda mu, lam, alpha: stats.invgauss(mu / lam, alpha, lam),
    "weibull": lambda shape, scale: stats.weibull_min(shape, scale=scale),
}


def family(rv: Variable) -> str:
    op = _draw(rv).op
    op = op.base_rv_op if isinstance(op, TruncatedRV) else op
    return getattr(op, "name", None) or type(op).__name__


def is_truncated(rv: Variable) -> bool:
    return isinstance(_draw(rv).op, TruncatedRV)


def parameters(rv: Variable) -> list[Variable]:
    """Those of the variable's distribution, as plain tensors that broadcast against it."""
    node = _draw(rv)
    if isinstance(node.op, TruncatedRV):
        *inputs, lower, upper = node.inputs
        base = node.op.base_rv_op.make_node(*inputs)
        return [*base.op.dist_params(base), lower, upper]
    if not isinstance(rv, XTensorVariable):
        return list(node.op.dist_params(node))
    return [
        x.values.dimshuffle([x.dims.index(dim) if dim in x.dims else "x" for dim in rv.dims])
        for x in node.op.dist_params(node)
    ]


def priors_of(model: pm.Model, rv: Variable) -> list[Any]:
    """A frozen SciPy distribution for each entry of a free variable."""
    if family(rv) not in PRIORS:
        raise ValueError(
            f"The prior of {rv.name!r} is {family(rv)}, but quadrature needs independent, proper "
            f"and continuous priors, one of: {', '.join(PRIORS)}; or pm.Truncated of one. Write it "
            "as a function of those: a multivariate normal is mu + chol @ z for standard normal z."
        )
    if parents := random_parents(model, parameters(rv)):
        raise ValueError(
            f"The prior of {rv.name!r} depends on {[x.name for x in parents]}, but quadrature needs"
            " independent priors. Write it non-centred: mu + sigma * z for a standard normal z."
        )

    @cache
    def frozen(*values: float) -> Any:
        if is_truncated(rv):
            return restricted(PRIORS[family(rv)](*values[:-2]), *values[-2:])
        return PRIORS[family(rv)](*values)

    shape = current_shape(unlabelled(rv)) or ()
    columns = [np.broadcast_to(value_of(x), shape).ravel() for x in parameters(rv)]
    priors = [frozen(*row) for row in zip(*columns, strict=True)]
    _require_whole_support(model, rv, priors)
    return priors


@np.errstate(all="ignore")
def _require_whole_support(model: pm.Model, rv: Variable, priors: list[Any]) -> None:
    """A transform that does not reach every value, such as `ordered`, changes the prior."""
    if (transform := model.rvs_to_transforms[rv]) is None:
        return
    low, high = np.array([prior.support() for prior in priors]).T
    # Neighbours near opposite ends of their supports, in both orders.
    near_low = np.where(
        np.isfinite(low), low + 1e-6 * np.fmin(high - low, 1), np.fmin(high, 0) - 1e6
    )
    near_high = np.where(
        np.isfinite(high), high - 1e-6 * np.fmin(high - low, 1), np.fmax(low, 0) + 1e6
    )
    for is_low in np.arange(len(priors)) % 2 == [[0], [1]]:
        x = np.where(is_low, near_low, near_high).reshape(current_shape(unlabelled(rv)) or ())
        given = rv.type.filter_variable(pt.constant(x.astype(rv.dtype)))
        inputs = rv.owner.inputs
        back = value_of(transform.backward(transform.forward(given, *inputs), *inputs))
        if back.shape != x.shape or not np.allclose(back, x, rtol=1e-4):
            raise ValueError(
                f"The transform {transform.name!r} restricts {rv.name!r} to part of its prior, "
                "which quadrature cannot follow. Use pm.Truncated for bounds, and sums of positive "
                "increments for an order."
            )


def value_of(graph: Variable) -> np.ndarray:
    return np.array(current_value(unlabelled(graph)), float)


def _draw(rv: Variable) -> Any:
    """The node that draws `rv`. `pymc.dims` may put its dimensions in order afterwards."""
    return rv.owner.inputs[0].owner if isinstance(rv.owner.op, Transpose) else rv.owner
