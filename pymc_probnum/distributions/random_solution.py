"""The solver's noise as variables of the model."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NoReturn

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.shape_utils import convert_dims
from pymc.logprob.abstract import _logprob
from pytensor.graph import Variable, vectorize_graph
from pytensor.tensor import TensorVariable

from pymc_probnum.forward import Randomisable, marked
from pymc_probnum.inputs import as_tensor
from pymc_probnum.noise import Noise

from .forward_rv import (
    DEFAULT_NOISE,
    ForwardRV,
    Size,
    draw_solutions,
    ensemble,
    known_length,
    model_variables,
    replicates,
    require_kinds,
)


class RandomSolution:
    """The randomised solution of a forward model, for use in any likelihood.

    The solver's noise joins the model as standard normal variables, `{name}_noise`, which NUTS
    samples with the rest. The solution is stored as `name`.

    Args:
        name: The solution's name in the model.
        forward: An `ODE`, or another forward model.
        noise: The randomisation.
        seed: If given, the noise is fixed at one draw instead of being sampled. The result is
            the *sample* posterior, which is as overconfident as the deterministic one.
        dims: Names for the solution's dimensions.
        size: The lengths of further axes in front, along which the noise is independent.
        shape: Those lengths, and then the solution's own.
    """

    def __new__(
        cls,
        name: str,
        forward: Randomisable,
        *,
        noise: Noise = DEFAULT_NOISE,
        seed: int | None = None,
        dims: Any = None,
        size: Any = None,
        shape: Any = None,
    ) -> TensorVariable:
        require_kinds(forward, noise)
        dims = convert_dims(dims)
        size = replicates(forward.solution(), size, shape, dims)
        shape = (*size, *forward.noise_shape(noise))
        if seed is None:
            normals = pm.Normal(f"{name}_noise", shape=shape)
        else:
            lengths: Any = [known_length(length) for length in shape]
            normals = as_tensor(np.random.default_rng(seed).standard_normal(lengths), "noise")
        one = pt.tensor(dtype=normals.dtype, shape=shape[len(size) :]) if size else normals
        solution = forward.perturbed(noise, one.astype("float64"))
        solution = marked(forward, solution, one if seed is None else None, noise)
        if size:
            solution = vectorize_graph(solution, {one: normals})
        return pm.Deterministic(name, solution, dims=dims)

    @classmethod
    def dist(
        cls,
        forward: Randomisable,
        *,
        noise: Noise = DEFAULT_NOISE,
        size: Any = None,
        shape: Any = None,
        rng: Variable | None = None,
    ) -> TensorVariable:
        """A random solution outside any model. With `size`, one draw is a whole ensemble."""
        require_kinds(forward, noise)
        law = _PerturbedSolution(forward, noise)
        return RandomSolutionRV.build(law, replicates(law.mean, size, shape), rng)


def seeded_ensemble(forward: Randomisable, noise: Noise, size: int, seed: Any) -> TensorVariable:
    """`size` perturbed solutions, with their noise fixed by `seed`."""
    require_kinds(forward, noise)
    normals = np.random.default_rng(seed).standard_normal((size, *forward.noise_shape(noise)))
    return ensemble(forward, noise, pt.constant(normals))


@dataclass(frozen=True, eq=False)
class _PerturbedSolution:
    forward: Randomisable
    noise: Noise

    @cached_property
    def mean(self) -> TensorVariable:
        return self.forward.solution()

    @cached_property
    def parameters(self) -> tuple[Variable, ...]:
        normals = pt.tensor(dtype="float64", shape=self.forward.noise_shape(self.noise))
        outputs = [self.mean, self.forward.perturbed(self.noise, normals)]
        return model_variables(self.forward, outputs, normals)

    def draw(self, rng: Variable, size: Size) -> tuple[Variable, TensorVariable]:
        return draw_solutions(self.forward, self.noise, rng, size)


class RandomSolutionRV(ForwardRV):
    name = "random_solution"
    _print_name = ("RandomSolution", r"\operatorname{RandomSolution}")


@_logprob.register(RandomSolutionRV)
def _no_density(op: RandomSolutionRV, *inputs: Any, **options: Any) -> NoReturn:
    raise NotImplementedError(
        "A random solution has no density of its own, so it cannot be observed, or sampled from "
        'its dist(). Give pmp.RandomSolution("z", forward) to a likelihood, or use InflatedNormal.'
    )
