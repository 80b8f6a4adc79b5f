"""A model's log-density as a function of one vector, its modes, and Gaussians fitted there."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph import graph_replace
from pytensor.tensor import TensorVariable

type Density = Callable[[np.ndarray], tuple[float, np.ndarray]]

_MEMORY = 20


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


def bound(function: Any, *extras: np.ndarray) -> Density:
    """`function` with its further inputs fixed, giving -inf wherever it or its gradient fails."""

    def density(x: np.ndarray) -> tuple[float, np.ndarray]:
        logp, gradient = function(x, *extras)
        return (float(logp) if np.isfinite(logp + gradient.sum()) else -np.inf), gradient

    return density


@dataclass(frozen=True)
class Peak:
    """Where a climb ended. `converged` says whether the gradient vanished there."""

    x: np.ndarray
    logp: float
    converged: bool


@np.errstate(all="ignore")
def climb(
    density: Density, x: np.ndarray, axes: np.ndarray, reach: float, max_steps: int = 200
) -> Peak:
    """L-BFGS with backtracking. SciPy's gives up where a trial point has no density.

    `axes` is a guess at a square root of the covariance, as a matrix or its diagonal. No step is
    longer than `reach` along any of them.
    """
    apply = np.dot if axes.ndim == 2 else np.multiply
    logp, gradient = density(x)
    slope = apply(gradient, axes)
    history: deque[tuple[np.ndarray, np.ndarray]] = deque(maxlen=_MEMORY)
    for _ in range(max_steps if logp > -np.inf else 0):
        step = _newton_step(slope, history)
        if (gain := slope @ step) < 1e-6:
            return Peak(x, logp, True)
        step = step * min(1, reach / abs(step).max())
        for _ in range(30):
            trial = x + apply(axes, step)
            higher, gradient = density(trial)
            if (rise := higher - logp) > 1e-4 * (expected := slope @ step):
                break
            step = step * np.clip(expected / (2 * (expected - rise)), 0.1, 0.5)
        else:
            return Peak(x, logp, gain < 1e-2)
        change = slope - (slope := apply(gradient, axes))
        if step @ change > 0:
            history.append((step, change))
        x, logp = trial, higher
    return Peak(x, logp, False)


def _newton_step(slope: np.ndarray, history: deque[tuple[np.ndarray, np.ndarray]]) -> np.ndarray:
    weights = []
    for step, change in reversed(history):
        weights.append(step @ slope / (step @ change))
        slope = slope - weights[-1] * change
    if history:
        step, change = history[-1]
        slope = slope * (step @ change / (change @ change))
    for (step, change), weight in zip(history, reversed(weights), strict=True):
        slope = slope + step * (weight - change @ slope / (step @ change))
    return slope


def principal_axes(
    density: Density, x: np.ndarray, axes: np.ndarray | None = None, difference: float = 1e-3
) -> tuple[np.ndarray, bool]:
    """A square root of Laplace's covariance at `x`, and whether the density is concave there.

    Differences the gradient over `difference` times `axes`, an earlier guess at that root.
    """
    axes = np.diag(1e-3 * abs(x) + 1e-5) if axes is None else axes
    slopes = [density(x - d)[1] - density(x + d)[1] for d in difference * axes.T]
    precision = np.array(slopes) @ axes / (2 * difference)
    if not np.isfinite(precision).all():
        return axes, False
    values, vectors = np.linalg.eigh((precision + precision.T) / 2)
    return axes @ vectors / np.sqrt(abs(values).clip(1e-14)), bool(values[0] > 0)


def laplace(density: Density, x: np.ndarray) -> tuple[Peak, np.ndarray]:
    """The mode reached from `x`, and a square root of the covariance there."""
    axes, _ = principal_axes(density, x)
    for _ in range(5):
        peak = climb(density, x, axes, reach=30, max_steps=60)
        x, (axes, is_concave) = peak.x, principal_axes(density, peak.x, axes)
        if is_concave and np.linalg.norm(density(x)[1] @ axes) < 0.05:
            return Peak(x, peak.logp, True), axes
    # An adaptive solver or a kink can leave the density rough. Its slopes over a whole standard
    # deviation still show the bulk.
    for _ in range(8):
        axes, is_concave = principal_axes(density, x, axes, difference=1)
        slope = np.mean([density(x + d)[1] for d in (*axes.T, *-axes.T)], axis=0) @ axes
        logp = density(moved := x + axes @ slope / max(1, np.linalg.norm(slope) / 3))[0]
        if not logp > peak.logp - 10:
            break
        if is_concave and np.linalg.norm(slope) < 0.2:
            return Peak(moved, logp, True), axes
        x = moved
    return Peak(peak.x, peak.logp, False), axes
