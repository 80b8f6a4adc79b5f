"""The law of Gaussian measurements of a randomised solution."""

from dataclasses import dataclass
from typing import Any

import pytensor.tensor as pt
from pymc.distributions.dist_math import check_parameters
from pytensor.graph import Variable, vectorize_graph
from pytensor.tensor import TensorVariable

from pymc_probnum.forward import Observe, Randomisable
from pymc_probnum.noise import Noise

from .forward_rv import ensemble


@dataclass(frozen=True, eq=False)
class Observation:
    """Gaussian measurements of a randomised forward model."""

    forward: Randomisable
    noise: Noise
    sigma: TensorVariable
    observe: Observe | None

    def mean(self) -> TensorVariable:
        """The data's mean if the solver made no error."""
        return self.forward.measured(self.forward.solution(), self.observe)

    def logp(self, data: TensorVariable) -> TensorVariable:
        sigma = pt.broadcast_to(self.sigma, data.shape)
        terms = self.forward.fitted_to(data).marginal_logp(self.noise, data, sigma, self.observe)
        return check_parameters(terms, pt.isnan(data) | (sigma > 0), msg="sigma > 0")

    def draw(self, rng: Variable, size: tuple[Any, ...]) -> tuple[Variable, TensorVariable]:
        shape = (*size, *self.forward.noise_shape(self.noise))
        rng, normals = pt.random.normal(size=shape, rng=rng, return_next_rng=True)
        paths = ensemble(self.forward, self.noise, normals)
        path = pt.tensor(dtype="float64", shape=paths.type.shape[len(size) :])
        means = vectorize_graph(self.forward.measured(path, self.observe), {path: paths})
        rng, errors = pt.random.normal(size=means.shape, rng=rng, return_next_rng=True)
        return rng, means + self.sigma * errors
