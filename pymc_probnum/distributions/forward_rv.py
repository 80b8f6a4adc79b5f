"""What the random variables of a forward model share."""

from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph import vectorize_graph
from pytensor.tensor import TensorVariable

from pymc_probnum.forward import Randomisable
from pymc_probnum.noise import LocalErrorNoise, Noise

DEFAULT_NOISE = LocalErrorNoise()


def require_kinds(forward: Any, noise: Any) -> None:
    if not isinstance(forward, Randomisable):
        raise TypeError(
            f"`forward` is a {type(forward).__name__}, but a forward model is needed. "
            "Pass the ODE or Diffusion itself, not the result of its solve()."
        )
    if not isinstance(noise, Noise):
        raise TypeError(f"`noise` is {noise!r}; pass a randomisation, such as LocalErrorNoise().")


def as_size(size: Any) -> tuple[Any, ...]:
    if size is None:
        return ()
    return tuple(size) if getattr(size, "ndim", np.iterable(size)) else (size,)


def ensemble(forward: Randomisable, noise: Noise, normals: TensorVariable) -> TensorVariable:
    """One perturbed solution for each leading index of `normals`."""
    member = pt.tensor(dtype="float64", shape=forward.noise_shape(noise))
    return vectorize_graph(forward.perturbed(noise, member), {member: normals.astype("float64")})
