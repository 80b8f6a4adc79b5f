"""PEtab's priors, cut off at the bounds, as densities of each parameter on its own scale."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
from scipy import stats

from .formula import Formula, call, negative

SCALES = ("lin", "log", "log10")
VALUE = "<value>"  # what the formulas here are functions of
_ROUNDING = 1e-15
_INSET = 1e-3  # the share of the prior that lies beyond a start which was moved off a bound


def scaled(x: Formula, scale: str) -> Formula:
    if scale == "lin":
        return x
    return call("divide", call("log", x), math.log(10) if scale == "log10" else 1.0)


def unscaled(x: Formula, scale: str) -> Formula:
    if scale == "lin":
        return x
    return call("power", 10.0, x) if scale == "log10" else call("exp", x)


def on_scale(x: Any, scale: str) -> Any:
    """For numbers. A bound that is not positive is no bound on a logarithmic scale."""
    with np.errstate(divide="ignore"):
        return x if scale == "lin" else getattr(np, scale)(np.maximum(x, 0.0))


def _rescaled(x: Any, source: str, target: str) -> Any:
    if source == target:
        return x
    linear = x if source == "lin" else np.exp(x) if source == "log" else 10.0**x
    return on_scale(linear, target)


def _log_slope(x: Formula, scale: str) -> Formula:
    """The logarithm of dx / d scaled(x)."""
    if scale == "lin":
        return 0.0
    return call("log", call("multiply", x, math.log(10) if scale == "log10" else 1.0))


def _gamma(shape: float, z: Formula) -> Formula:
    power = call("multiply", shape - 1, call("log", z))
    return call("add", power, negative(z), -math.lgamma(shape))


def _half_square(z: Formula) -> Formula:
    return call("multiply", -0.5, z, z)


class PriorFamily(NamedTuple):
    """The names of its parameters; from those, SciPy's distribution; and from its shape and
    `z = (x - loc) / scale`, the log-density of `z`."""

    parameters: tuple[str, ...]
    distribution: Callable[..., Any]
    log_density: Callable[..., Formula]


def _located(distribution: Any, log_density: Callable[..., Formula]) -> PriorFamily:
    return PriorFamily(("location", "scale"), lambda a, b: (distribution, (), a, b), log_density)


_FAMILIES = {
    "uniform": PriorFamily(
        ("lower", "upper"), lambda a, b: (stats.uniform, (), a, b - a), lambda z: 0.0
    ),
    "normal": _located(stats.norm, lambda z: call("add", _half_square(z), -math.log(math.tau) / 2)),
    "laplace": _located(stats.laplace, lambda z: call("subtract", -math.log(2), call("abs", z))),
    "cauchy": _located(
        stats.cauchy,
        lambda z: call("subtract", -math.log(math.pi), call("log1p", call("multiply", z, z))),
    ),
    "gamma": PriorFamily(("shape", "scale"), lambda a, b: (stats.gamma, (a,), 0.0, b), _gamma),
    "chisquare": PriorFamily(("dof",), lambda k: (stats.gamma, (k / 2,), 0.0, 2.0), _gamma),
    "exponential": PriorFamily(("scale",), lambda b: (stats.expon, (), 0.0, b), negative),
    "rayleigh": PriorFamily(
        ("scale",),
        lambda b: (stats.rayleigh, (), 0.0, b),
        lambda z: call("add", call("log", z), _half_square(z)),
    ),
}


@dataclass(frozen=True)
class ParameterPrior:
    """The prior of a free variable, which is a parameter on `scale`.

    Attributes:
        family: The distribution that the parameter has on `prior_scale`, or "flat".
        lower, upper: The variable's range.
        start: Where sampling starts.
    """

    family: str
    parameters: tuple[float, ...]
    prior_scale: str
    scale: str
    lower: float
    upper: float
    start: float = math.nan

    @classmethod
    def of(
        cls,
        name: str,
        *,
        family: str,
        parameters: tuple[float, ...],
        prior_scale: str,
        scale: str,
        bounds: tuple[float, float],
        nominal: float,
    ) -> Self:
        """From a row of the parameter table, whose bounds and nominal value are not scaled."""
        lower, upper = (float(on_scale(x, scale)) for x in bounds)
        if not lower < upper:
            raise ValueError(
                f"{name} has the bounds {bounds}, which leave no room on the {scale} scale. To "
                "hold it fixed, do not estimate it."
            )
        if family == "uniform" and not parameters:
            parameters = tuple(float(on_scale(x, prior_scale)) for x in bounds)
        self = cls(family, parameters, prior_scale, scale, lower, upper)
        if family == "uniform" and prior_scale == scale and len(parameters) == 2:
            lower, upper = max(lower, parameters[0]), min(upper, parameters[1])
            family = "flat" if upper - lower == math.inf else family
            self = cls(family, (lower, upper), scale, scale, lower, upper)
        if family != "flat":
            self = self._checked(name)
        return replace(self, start=self._start(float(on_scale(nominal, scale))))

    def _checked(self, name: str) -> Self:
        """This prior, with a range that goes no further than its support."""
        needed = _FAMILIES[self.family].parameters
        if len(self.parameters) != len(needed):
            raise ValueError(
                f"The {self.family} prior of {name} has the parameters {self.parameters}, but "
                f"needs {';'.join(needed)}."
            )
        distribution, shape, location, width = self._standard
        support = location + width * np.array(distribution.support(*shape))
        support = _rescaled(support, self.prior_scale, self.scale)
        if self.family == "uniform" and not self.is_uniform:  # exp(log(5)) is less than 5
            support += _ROUNDING * abs(support) * [-1, 1]
        lower, upper = support.tolist()
        self = replace(self, lower=max(self.lower, lower), upper=min(self.upper, upper))
        if not (0 < width < math.inf and self.lower < self.upper and self._mass() > 0):
            raise ValueError(
                f"The {self.family} prior of {name} has the parameters {self.parameters}, which "
                "give no probability to the range between its bounds."
            )
        return self

    def _start(self, nominal: float) -> float:
        if self.lower < nominal < self.upper:
            return nominal
        if self.family == "flat":
            return float(np.clip(0.0, self.lower + 1, self.upper - 1))
        share = _INSET if nominal <= self.lower else 1 - _INSET if nominal >= self.upper else 0.5
        return float(self.quantile(share))

    @property
    def is_uniform(self) -> bool:
        return self.family == "uniform" and self.prior_scale == self.scale

    @property
    def _standard(self) -> tuple[Any, tuple[float, ...], float, float]:
        return _FAMILIES[self.family].distribution(*self.parameters)

    def _tails(self) -> tuple[np.ndarray, Callable[..., Any]]:
        """The tail probabilities of the range's ends, on the side where they do not round to 1."""
        distribution, shape, location, width = self._standard
        ends = _rescaled(np.array([self.lower, self.upper]), self.scale, self.prior_scale)
        below = distribution.cdf(z := (ends - location) / width, *shape)
        if below[0] > 0.5:
            return distribution.sf(z, *shape), distribution.isf
        return below, distribution.ppf

    def _mass(self) -> float:
        return float(abs(np.diff(self._tails()[0])[0]))

    def quantile(self, share: Any) -> Any:
        (first, last), inverse = self._tails()
        _, shape, location, width = self._standard
        value = location + width * inverse(first + share * (last - first), *shape)
        return np.clip(_rescaled(value, self.prior_scale, self.scale), self.lower, self.upper)

    def log_density(self) -> Formula:
        """Within the range."""
        if self.family == "flat":
            return 0.0
        _, shape, location, width = self._standard
        x: Formula = VALUE
        jacobian: Formula = 0.0
        if self.prior_scale != self.scale:
            x = scaled(linear := unscaled(VALUE, self.scale), self.prior_scale)
            slopes = (_log_slope(linear, scale) for scale in (self.scale, self.prior_scale))
            jacobian = call("subtract", *slopes)
        z = call("divide", call("subtract", x, location), width)
        density = _FAMILIES[self.family].log_density(*shape, z)
        return call("add", density, jacobian, -math.log(width * self._mass()))
