"""The law of Gaussian measurements of a randomised solution."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pytensor
import pytensor.tensor as pt
from pymc.distributions.dist_math import check_parameters
from pytensor.graph import Variable, vectorize_graph
from pytensor.graph.fg import FrozenFunctionGraph
from pytensor.tensor import TensorVariable

from pymc_probnum.forward import Observe, Randomisable
from pymc_probnum.inputs import current_value
from pymc_probnum.noise import Noise
from pymc_probnum.output_noise import MeasuredErrorModel
from pymc_probnum.per_row import RowFunction

from .forward_rv import Size, draw_solutions, model_variables
from .row_values import rebound


@dataclass(frozen=True, eq=False)
class Observation:
    """Gaussian measurements of a randomised forward model.

    Data may have further axes in front, along which they are independent replicates.

    Attributes:
        sigma: A tensor that broadcasts against the data, or a function of their mean.
    """

    forward: Randomisable
    noise: Noise
    sigma: TensorVariable | RowFunction
    observe: Observe | None

    @cached_property
    def mean(self) -> TensorVariable:
        """The data's mean if the solver made no error."""
        return self.forward.measured(self.forward.solution(), self.observe)

    def sigma_at(self, mean: TensorVariable) -> TensorVariable:
        """The standard deviation of one replicate's measurements, if this is their mean."""
        return self.sigma(mean) if isinstance(self.sigma, RowFunction) else self.sigma

    def sigma_given(self, data: TensorVariable) -> TensorVariable:
        """Each entry's standard deviation in the density of one replicate's `data`."""
        if not isinstance(self.sigma, RowFunction):
            return pt.broadcast_to(self.sigma, data.shape)
        return self.forward.fitted_to(data).sigma_given(self.noise, data, self.sigma, self.observe)

    def near(self, data: TensorVariable) -> "Observation":
        """The same, with the solver's error measured where `data` put the parameters.

        One that has been given data already follows any others by itself.
        """
        forward = self.forward
        if not isinstance(forward, MeasuredErrorModel) or forward.has_data:
            return self
        if (values := current_value(data.astype("float64"))) is None:
            return self
        rows = values.reshape(-1, *values.shape[data.ndim - self.mean.ndim :])
        values = np.ma.filled(np.ma.masked_invalid(rows).mean(axis=0), np.nan)
        if (key := values.tobytes()) not in self._near:
            sigma = current_value(self.sigma_at(pt.constant(np.nan_to_num(values))))
            forward = forward.near(values, np.asarray(1 if sigma is None else sigma), self.observe)
            self._near.clear()
            self._near[key] = replace(self, forward=forward)
        return self._near[key]

    @cached_property
    def _near(self) -> dict[bytes, "Observation"]:
        """The last result of `near`. A fit asks for its log-density several times."""
        return {}

    def with_row_values(self, per_row: Any, solution: TensorVariable) -> "Observation":
        """The same measurements of the rows of `solution`, which have these values."""
        observe = rebound(self.observe, per_row, solution)
        sigma = rebound(self.sigma, per_row, self.forward.measured(solution, observe))
        return replace(self, observe=observe, sigma=sigma)

    @property
    def varies_by_row(self) -> bool:
        """Whether `observe` or `sigma` needs values that only the data's own rows have."""
        return any(isinstance(x, RowFunction) and x.varying for x in (self.observe, self.sigma))

    def widened(self, factor: TensorVariable) -> "Observation":
        """The same, with `sigma` multiplied by a number."""
        if not isinstance(sigma := self.sigma, RowFunction):
            return replace(self, sigma=sigma * factor)

        def wider(*args: TensorVariable, **named: TensorVariable) -> TensorVariable:
            return sigma.function(*args, **named) * factor

        return replace(self, sigma=replace(sigma, function=wider))

    def logp(self, data: TensorVariable) -> TensorVariable:
        """Each entry's log-density given those before it. The terms sum to the joint density."""
        return self.for_each_replicate(self._given_earlier, data)

    def held_out_logp(self, data: TensorVariable) -> TensorVariable:
        """Each entry's log-density given all the others."""
        return self.for_each_replicate(self._given_the_rest, data)

    def draw(self, rng: Variable, size: Size) -> tuple[Variable, TensorVariable]:
        rng, paths = draw_solutions(self.forward, self.noise, rng, size)
        path = pt.tensor(dtype="float64", shape=paths.type.shape[len(size) :])
        mean = self.forward.measured(path, self.observe)
        means, sigma = vectorize_graph([mean, self.sigma_at(mean)], {path: paths})
        rng, errors = pt.random.normal(size=means.shape, rng=rng, return_next_rng=True)
        return rng, (means + sigma * errors).astype(pytensor.config.floatX)

    @cached_property
    def parameters(self) -> tuple[Variable, ...]:
        data, terms = self._traced
        return model_variables(self.forward, [self.mean, terms], data)

    @cached_property
    def logp_graph(self) -> FrozenFunctionGraph:
        """`logp`, as a function of one replicate and the parameters."""
        data, terms = self._traced
        return FrozenFunctionGraph.from_io([data, *self.parameters], [terms])

    @cached_property
    def _traced(self) -> tuple[TensorVariable, TensorVariable]:
        data = pt.tensor(dtype="float64", shape=self.mean.type.shape)
        return data, self.logp(data)

    def for_each_replicate(
        self, function: Callable[[TensorVariable], TensorVariable], data: TensorVariable
    ) -> TensorVariable:
        data = data.astype("float64")
        if data.ndim == self.mean.ndim:
            return function(data)
        one = pt.tensor(dtype="float64", shape=self.mean.type.shape)
        return vectorize_graph(function(one), {one: data})

    def _given_earlier(self, data: TensorVariable) -> TensorVariable:
        forward = self.forward.fitted_to(data)
        if isinstance(self.sigma, RowFunction):
            return forward.heteroscedastic_logp(self.noise, data, self.sigma, self.observe)
        sigma = self.sigma_given(data)
        terms = forward.marginal_logp(self.noise, data, sigma, self.observe)
        return check_parameters(terms, pt.isnan(data) | (sigma > 0), msg="sigma > 0")

    def _given_the_rest(self, data: TensorVariable) -> TensorVariable:
        """Every leave-one-out density of a Gaussian, from one gradient of its log-density.

        With precision P, the gradient in the data is g = -P (data - mean), and that in an entry's
        `sigma` is sigma (g^2 - P_ii). A `sigma` that follows the prediction is held fixed, as the
        linearisation is.
        """
        forward = self.forward.fitted_to(data)
        data, sigma = data.copy(), self.sigma_given(data).copy()
        logp = forward.linearised_logp(self.noise, data, sigma, self.observe).sum()
        score, by_sigma = pt.grad(logp, [data, sigma])
        precision = score**2 - by_sigma / sigma
        return (pt.log(precision / (2 * np.pi)) - score**2 / precision) / 2
