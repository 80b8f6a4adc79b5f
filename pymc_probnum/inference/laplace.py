"""A model's log-density as a function of one vector, its modes, and Gaussians fitted there."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph import graph_replace
from pytensor.tensor import TensorVariable

from .lbfgs import Density, Optimum, lbfgs

# Lengths and slopes are in standard deviations.
_MAX_STEP, _MAX_ROUGH_STEP = 30, 3
_SLOPE_TOLERANCE, _ROUGH_SLOPE_TOLERANCE = 0.05, 0.2
_ROUNDS, _ROUGH_ROUNDS = 5, 8
_MAX_ROUGH_FALL = 10  # in log-density, from the highest point found


class Flattening:
    """Lays a model's free variables, on their unconstrained scales, end to end in one vector."""

    def __init__(self, model: pm.Model, caller: str) -> None:
        if not model.free_RVs or model.discrete_value_vars:
            raise ValueError(
                f"{caller} follows gradients, so it needs free variables, all continuous. This "
                f"model has {[rv.name for rv in model.free_RVs]}, of which "
                f"{[var.name for var in model.discrete_value_vars]} are discrete; sum those out."
            )
        self.model, point = model, model.initial_point(0)
        self.values = [model.rvs_to_values[rv] for rv in model.free_RVs]
        self.centre = np.concatenate([point[var.name].ravel() for var in self.values]).astype(float)
        self.vector = pt.tensor("x", dtype="float64", shape=self.centre.shape)
        self.shapes = {rv.name: point[model.rvs_to_values[rv].name].shape for rv in model.free_RVs}
        ends = np.cumsum([0, *(np.prod(shape, dtype=int) for shape in self.shapes.values())])
        self.slices = dict(zip(self.shapes, map(slice, ends, ends[1:]), strict=False))

    def of_vector(self, outputs: Sequence[TensorVariable]) -> list[TensorVariable]:
        """Graphs of the model's value variables, as graphs of `vector`."""
        parts = {
            var: var.type.filter_variable(self.vector[part].reshape(shape).astype(var.dtype))
            for var, part, shape in zip(
                self.values, self.slices.values(), self.shapes.values(), strict=True
            )
        }
        return graph_replace([out.copy() for out in outputs], parts, strict=False)

    def natural(self, variables: Sequence[TensorVariable]) -> list[TensorVariable]:
        """The model's `variables` on their own scales, as graphs of `vector`."""
        return self.of_vector(self.model.replace_rvs_by_values(variables))

    def unconstrained(self) -> TensorVariable:
        """The vector, as a graph of the free variables."""
        parts = []
        for rv in self.model.free_RVs:
            transform = self.model.rvs_to_transforms[rv]
            parts.append(rv if transform is None else transform.forward(rv, *rv.owner.inputs))
        return pt.concatenate([part.ravel().astype("float64") for part in parts])

    def compile(self, logp: TensorVariable, extras: Sequence[TensorVariable], mode: Any) -> Any:
        """A function from the vector and `extras`, to `logp` and its gradient. Checks no input."""
        logp = pm.pytensorf.rewrite_pregrad(self.of_vector([logp])[0])
        return pm.compile(
            [self.vector, *extras],
            [logp, pt.grad(logp, self.vector)],
            mode=mode,
            trust_input=True,
            on_unused_input="ignore",
        )


def principal_axes(
    density: Density, x: np.ndarray, axes: np.ndarray, difference: float = 1e-3
) -> tuple[np.ndarray, bool]:
    """A square root of Laplace's covariance at `x`, and whether the density is concave there.

    Differences the gradient over `difference` times `axes`, an earlier guess at that root.
    """
    slopes = [density(x - d)[1] - density(x + d)[1] for d in difference * axes.T]
    precision = np.array(slopes) @ axes / (2 * difference)
    if not np.isfinite(precision).all():
        return axes, False
    values, vectors = np.linalg.eigh((precision + precision.T) / 2)
    return axes @ vectors / np.sqrt(abs(values).clip(1e-14)), bool(values[0] > 0)


def laplace(density: Density, x: np.ndarray) -> tuple[Optimum, np.ndarray]:
    """The mode reached from `x`, and a square root of the covariance there."""
    axes, _ = principal_axes(density, x, np.diag(1e-3 * abs(x) + 1e-5))
    for _ in range(_ROUNDS):
        top = lbfgs(density, x, axes, _MAX_STEP, max_iterations=60)
        x = top.x
        axes, is_concave = principal_axes(density, x, axes)
        if is_concave and np.linalg.norm(density(x)[1] @ axes) < _SLOPE_TOLERANCE:
            return Optimum(x, top.logp, True), axes
    return _rough_laplace(density, top, axes)


def _rough_laplace(density: Density, top: Optimum, axes: np.ndarray) -> tuple[Optimum, np.ndarray]:
    """Newton's method on gradients taken a whole standard deviation apart.

    An adaptive solver or a kink can leave a density rough, but such slopes still show its bulk.
    """
    x = top.x
    for _ in range(_ROUGH_ROUNDS):
        axes, is_concave = principal_axes(density, x, axes, difference=1)
        slope = np.mean([density(x + d)[1] for d in (*axes.T, *-axes.T)], axis=0) @ axes
        length = np.linalg.norm(slope)
        x = x + axes @ slope / max(1, length / _MAX_ROUGH_STEP)
        logp = density(x)[0]
        if not logp > top.logp - _MAX_ROUGH_FALL:
            break
        if is_concave and length < _ROUGH_SLOPE_TOLERANCE:
            return Optimum(x, logp, True), axes
    return Optimum(top.x, top.logp, False), axes
