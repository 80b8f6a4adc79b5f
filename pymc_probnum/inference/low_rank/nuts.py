"""A Laplace approximation as the start and the metric of NUTS."""

from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any, Self

import numpy as np
import pymc as pm
import xarray as xr
from pymc.blocking import RaveledVars
from pymc.step_methods.hmc.quadpotential import QuadPotential

from pymc_probnum.model_graph.coordinates import Coordinates

from .fit import owners
from .gaussian import RidgeGaussian

_WORTH_SCALING = 0.5  # a direction nearer than this to the prior's width is not worth its cost
_JITTER = 0.3  # of the step: every direction has one period, with which a fixed step can resonate
_STARTS = 10


class LaplaceNUTS(pm.NUTS):
    """NUTS in the coordinates of a Laplace approximation: `pm.sample(step=LaplaceNUTS(laplace))`.

    The draws are of the model's own posterior, however rough the approximation. Each chain starts
    at one of its draws, whatever the `initvals`. Only the step size is tuned, by default for 200
    draws.

    Args:
        laplace: What `fit_laplace` gave for this model, or for any with the same free variables,
            such as one with a coarser solver.
        model: By default the model in context.
        **keywords: As for `pm.NUTS`, such as `target_accept`.
    """

    default_tune_steps = 200

    def __new__(cls, laplace: Any = None, **keywords: Any) -> Self:
        return super().__new__(cls, **keywords)  # which would take `laplace` for the variables

    def __init__(
        self, laplace: xr.DataTree, *, model: pm.Model | None = None, **keywords: Any
    ) -> None:
        model = pm.modelcontext(model)
        self._gaussian = gaussian = _gaussian_of(laplace, model)
        self._bend = _Bend(gaussian)
        defaults = {"step_rand": _jittered, "target_accept": 0.85}
        potential = _LaplacePotential(gaussian, model.value_vars[0].dtype)
        super().__init__(model.value_vars, model=model, potential=potential, **defaults | keywords)
        density = self.integrator._logp_dlogp_func
        self.integrator._logp_dlogp_func = partial(self._bend.straightened, density)

    def astep(self, q0: RaveledVars) -> tuple[RaveledVars, Any]:
        straight = q0.data - self._bend.offset(q0.data) if self.iter_count else self._start(q0)
        q, stats = super().astep(RaveledVars(straight.astype(q0.data.dtype), q0.point_map_info))
        x = q.data + self._bend.offset(q.data)
        return RaveledVars(x.astype(q.data.dtype), q.point_map_info), stats

    def _start(self, q0: RaveledVars) -> np.ndarray:
        for x in [*self._gaussian.draws(_STARTS, self.rng), self._gaussian.centre, q0.data]:
            straight = (x - self._bend.offset(x)).astype(q0.data.dtype)
            logp, gradient = self.integrator._logp_dlogp_func(straight, q0.point_map_info)
            if np.isfinite(logp + gradient.sum()):
                break
        return straight


class _Bend:
    """How far the ridge lies from its tangent. That shear leaves volumes as they are."""

    def __init__(self, gaussian: RidgeGaussian) -> None:
        self._held = held = gaussian.precision.scales == 0
        self._centre, self._bends = gaussian.centre[held], gaussian.bends * ~held
        self._whitening = np.linalg.inv(gaussian.tangents[:, held])

    def _slopes(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        t = (x[self._held] - self._centre) @ self._whitening
        return t, t @ self._bends

    def offset(self, x: np.ndarray) -> np.ndarray:
        t, slopes = self._slopes(x)
        return t @ slopes / 2

    def straightened(self, density: Callable, u: np.ndarray, layout: Any) -> tuple[Any, np.ndarray]:
        """The log-density and its gradient at the point that is bent from `u`."""
        t, slopes = self._slopes(u)
        logp, gradient = density((u + t @ slopes / 2).astype(u.dtype), layout)
        gradient[self._held] += self._whitening @ (slopes @ gradient)
        return logp, gradient


class _LaplacePotential(QuadPotential):
    """The kinetic energy whose mass matrix is the approximation's precision."""

    def __init__(self, gaussian: RidgeGaussian, dtype: str) -> None:
        super().__init__()
        self.dtype, self._tangents = np.dtype(dtype), gaussian.tangents
        self._precision = gaussian.precision.truncated(_WORTH_SCALING)

    def velocity(self, x: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
        scales, out = self._precision.scales, np.empty_like(x) if out is None else out
        out[:] = scales * self._precision.power(scales * x, -1)
        out += self._tangents @ x @ self._tangents
        return out

    def energy(self, x: np.ndarray, velocity: np.ndarray | None = None) -> float:
        return float(x @ (self.velocity(x) if velocity is None else velocity)) / 2

    def velocity_energy(self, x: np.ndarray, v_out: np.ndarray) -> float:
        return self.energy(x, self.velocity(x, v_out))

    def random(self) -> np.ndarray:
        scales, tangents = self._precision.scales, self._tangents
        normals, held = self.rng.standard_normal(len(scales)), scales == 0
        momentum = self._precision.power(normals, 0.5) / np.where(held, np.inf, scales)
        momentum[held] = np.linalg.solve(tangents[:, held], normals[held] - tangents @ momentum)
        return momentum.astype(self.dtype)


def _jittered(step_size: float, rng: np.random.Generator) -> float:
    return step_size * rng.uniform(1 - _JITTER, 1 + _JITTER)


def _gaussian_of(laplace: Any, model: pm.Model) -> RidgeGaussian:
    if not (isinstance(laplace, xr.DataTree) and "laplace" in laplace.children):
        raise TypeError(
            f"`laplace` is a {type(laplace).__name__} with no group of that name; pass what "
            "pmp.fit_laplace returned."
        )
    data = laplace["laplace"].to_dataset()
    given, needed = data["variable"].to_numpy(), owners(Coordinates(model, model.free_RVs))
    if not np.array_equal(given, needed):
        raise ValueError(
            f"`laplace` has the variables and sizes {_sizes(given)}, but the model has "
            f"{_sizes(needed)}. Call pmp.fit_laplace on this model."
        )
    return RidgeGaussian.from_dataset(data)


def _sizes(names: np.ndarray) -> dict[str, int]:
    return dict(Counter(map(str, names)))
