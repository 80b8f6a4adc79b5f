"""Finds a posterior's main mode, so that chains start there."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.initial_point import make_initial_point_fn
from pytensor.compile.mode import Mode
from pytensor.graph import ancestors
from pytensor.tensor import TensorVariable

from pymc_probnum.inputs import current_shape, current_value
from pymc_probnum.model_graph.swap import forward_models, inflated_variables, reconnected

from .jitter import NarrowStart
from .laplace import Flattening, principal_axes
from .lbfgs import Density, Optimum, lbfgs, with_data

_CANDIDATES = 16  # points screened for each start
_LARGEST_HESSIAN = 300

# A stage is the share of the time span whose data count, and the factor that widens their noise.
_SCHEDULES = (
    ((1, 100), (1, 10)),
    ((0.15, 30), (0.3, 30), (0.6, 30), (1, 10)),
    ((0.1, 3), (0.2, 3), (0.4, 3), (0.7, 3)),
    (),
)


def find_start(
    model: pm.Model | None = None, *, n_starts: int = 16, random_seed: Any = 0, mode: Any = None
) -> dict[str, Any]:
    """Keyword arguments that start every chain in the main mode: `pm.sample(**find_start())`.

    Climbs from many draws of the prior, first on easier likelihoods (noisier data, or only the
    earliest), and keeps the mode with the most mass. Under any sampler, the chains are then
    scattered by the posterior's own width, not by the usual 1 on the unconstrained scale.

    Args:
        model: By default the model in context.
        n_starts: How many climbs to make.
        random_seed: Fixes their starting points.
        mode: PyTensor's mode for the log-density.

    Returns:
        `{"initvals": {name: array}}`, with each free variable on its own scale.
    """
    if n_starts < 1:
        raise ValueError(f"`n_starts` is {n_starts}, but must be at least 1.")
    model = pm.modelcontext(model)
    flat, stage = Flattening(model, "find_start"), pt.tensor("stage", dtype="float64", shape=(2,))
    function = flat.compile(_eased_logp(model, stage[0], stage[1]), [stage], mode)

    def eased(horizon: float = 1, widening: float = 1) -> Density:
        return with_data(function, np.array([horizon, widening], float))

    points = _candidates(flat, n_starts * _CANDIDATES, np.random.default_rng(random_seed))
    scales = np.subtract(*np.quantile(points, [0.84, 0.16], axis=0)) / 2
    # A hierarchy's density is unbounded as its spread shrinks, so its parameters move separately.
    is_upper = _hyperparameters(flat)
    lower, upper = scales * ~is_upper, scales * is_upper
    points[:, is_upper] = flat.centre[is_upper]

    with np.errstate(all="ignore"):
        heights = np.array([eased(1, 10)(x)[0] for x in points])
        if not (n_usable := np.isfinite(heights).sum()):
            raise ValueError(
                f"The log-density or its gradient is not finite at any of {len(points)} draws of "
                "the prior. model.debug() names the variable, and ODE.diagnose() a failed solve."
            )
        # The best points crowd into the broadest mode, so every other start is taken as drawn.
        best = np.argsort(-heights)[:n_usable]
        order = dict.fromkeys(np.column_stack([best, np.sort(best)]).flat)
        peaks = []
        for i, x in enumerate(points[list(order)[:n_starts]]):
            for easier in _SCHEDULES[i // 2 % len(_SCHEDULES)]:
                x = lbfgs(eased(*easier), x, lower, max_step=1, max_iterations=40).x
            for axes in (lower, upper, lower) if is_upper.any() else (lower,):
                x = (peak := lbfgs(eased(), x, axes, max_step=1)).x
            peaks.append(peak)
        x, widths = _heaviest(eased(), peaks, scales, ~is_upper)
    values = pm.compile([flat.vector], flat.natural(model.free_RVs), mode=Mode("py", None))(x)
    return {
        "initvals": {
            name: NarrowStart.at(value, name, widths[flat.slices[name]].reshape(shape))
            for (name, shape), value in zip(flat.shapes.items(), values, strict=True)
        }
    }


def _eased_logp(
    model: pm.Model, horizon: TensorVariable, widening: TensorVariable
) -> TensorVariable:
    """The log-density, given the data up to `horizon` with their noise widened."""
    inflated, total = inflated_variables(model), model.logp(model.free_RVs + model.potentials)
    for rv in model.observed_RVs:
        if rv in inflated:
            seen = rv.owner.op.observation
            terms = replace(seen, sigma=seen.sigma * widening).logp(model.rvs_to_values[rv])
            terms = model.replace_rvs_by_values([reconnected(terms, rv)])[0]
        else:
            terms = model.logp(rv, sum=False)[0] / widening**2
        if terms.ndim and (progress := _progress(model, model.rvs_to_values[rv])) is not None:
            terms = pt.switch(pt.shape_padright(progress, terms.ndim - 1) <= horizon, terms, 0.0)
        total += terms.sum()
    return total


def _progress(model: pm.Model, data: TensorVariable) -> TensorVariable | None:
    """For data with one row for each of a forward model's times, the share that come no later."""
    for forward in forward_models(model):
        times = current_value(forward.times) if hasattr(forward, "times") else None
        if times is not None and (current_shape(data) or ())[:1] == times.shape:
            return pt.constant(np.searchsorted(np.sort(times), times) / len(times))
    return None


def _candidates(flat: Flattening, n: int, rng: np.random.Generator) -> np.ndarray:
    """The model's initial point, then draws of the prior, or where there are none, jitter."""
    model, seeds = flat.model, rng.integers(2**31, size=max(n, 32))
    jittered = flat.centre + rng.uniform(-2, 2, (len(seeds), len(flat.centre)))
    draw = make_initial_point_fn(model=model, overrides=dict.fromkeys(model.free_RVs, "prior"))
    try:
        with np.errstate(all="ignore"):
            rows = [np.concatenate([x.ravel() for x in draw(seed).values()]) for seed in seeds]
    except NotImplementedError:  # an improper prior, or a CustomDist with only a log-density
        rows = [*jittered]
    return np.vstack([flat.centre, np.where(np.isfinite(rows), rows, jittered)])


def _hyperparameters(flat: Flattening) -> np.ndarray:
    """Which entries of the vector belong to a parameter of another free variable's prior."""
    free = flat.model.free_RVs
    parents = set(ancestors([var for rv in free for var in rv.owner.inputs]))
    is_upper = np.zeros(len(flat.centre), bool)
    for rv in parents.intersection(free):
        is_upper[flat.slices[rv.name]] = True
    return is_upper


def _distinct(peaks: list[Optimum]) -> Iterator[Optimum]:
    """The peaks that could hold the most mass, without repeats."""
    peaks, last = sorted(peaks, key=lambda peak: -peak.logp), np.inf
    for peak in peaks:
        if last - 0.01 > peak.logp >= peaks[0].logp - 20:
            last = peak.logp
            yield peak


def _heaviest(
    density: Density, peaks: list[Optimum], scales: np.ndarray, is_lower: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The mode with the most mass by Laplace's method, and each entry's width given the rest."""
    if max(peak.logp for peak in peaks) == -np.inf:
        raise ValueError("No climb reached a finite log-density. Raise `n_starts`.")
    if len(scales) > _LARGEST_HESSIAN:
        return next(_distinct(peaks)).x, 1e-3 * scales.clip(max=1)
    found = []
    for peak in _distinct(peaks):
        axes, is_concave = principal_axes(density, peak.x, np.diag(1e-3 * scales + 1e-12))
        widths = 1 / np.linalg.norm(np.linalg.inv(axes), axis=0)
        volume = np.linalg.slogdet(axes)[1] if is_concave and is_lower.all() else None
        volume = np.log(np.minimum(widths, scales)).sum() if volume is None else volume
        found.append((peak.logp + volume, peak.x, np.minimum(widths, scales.clip(max=1))))
    return max(found, key=lambda entry: entry[0])[1:]
