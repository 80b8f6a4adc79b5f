"""The solver's noise as variables of the model."""

from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable

from pymc_probnum.forward import Randomisable, marked
from pymc_probnum.inputs import as_tensor
from pymc_probnum.noise import Noise

from .forward_rv import DEFAULT_NOISE, as_size, ensemble, require_kinds


def seeded_ensemble(forward: Randomisable, noise: Noise, size: int, seed: Any) -> TensorVariable:
    """`size` perturbed solutions, with their noise fixed by `seed`."""
    require_kinds(forward, noise)
    normals = np.random.default_rng(seed).standard_normal((size, *forward.noise_shape(noise)))
    return ensemble(forward, noise, pt.constant(normals))


class RandomSolution:
    """The randomised solution of a forward model, for use in any likelihood.

    The solver's noise joins the model as standard normal variables, `{name}_noise`, which NUTS
    samples with the rest. The solution is stored as `name`.

    Args:
        name: The solution's name in the model.
        forward: An `ODE` with a fixed-step method, or another forward model.
        noise: The randomisation.
        seed: If given, the noise is fixed at one draw instead of being sampled. The result is
            the *sample* posterior, which is as overconfident as the deterministic one.
        dims: Names for the solution's dimensions.
    """

    def __new__(
        cls,
        name: str,
        forward: Randomisable,
        *,
        noise: Noise = DEFAULT_NOISE,
        seed: int | None = None,
        dims: Any = None,
    ) -> TensorVariable:
        require_kinds(forward, noise)
        shape = forward.noise_shape(noise)
        if seed is None:
            normals = pm.Normal(f"{name}_noise", shape=shape)
        else:
            normals = np.random.default_rng(seed).standard_normal(shape)
        solution = forward.perturbed(noise, as_tensor(normals, "noise"))
        return pm.Deterministic(
            name, marked(forward, solution, normals if seed is None else None), dims=dims
        )

    @classmethod
    def dist(
        cls, forward: Randomisable, *, noise: Noise = DEFAULT_NOISE, size: Any = None
    ) -> TensorVariable:
        """A random solution outside any model. With `size`, one draw is a whole ensemble."""
        require_kinds(forward, noise)
        normals = pm.Normal.dist(size=(*as_size(size), *forward.noise_shape(noise)))
        return ensemble(forward, noise, normals)
