"""Whatever is computed from a solution after the fit, with a solver accurate enough for it."""

import warnings
from collections.abc import Sequence

import numpy as np
import pymc as pm
import xarray as xr
from pytensor.graph import Variable

from pymc_probnum.diagnostics.solver_check import Reference
from pymc_probnum.model_graph.evaluate import Draws, OfDraws, batched, count, rows
from pymc_probnum.model_graph.labels import stacked
from pymc_probnum.model_graph.swap import Swap, marks, swapped

from .accurate import spaced
from .preparation import outermost_marks
from .regression import regress
from .space import PointLayout

_TOLERANCE = 0.1  # of an entry's posterior sd
_FLOOR = 0.1  # an entry that hardly varies is measured by this share of the others' sd
_OF_ONE_POINT = 1e-2  # with no sd, errors are measured by this share of the largest entry
_TESTS, _MAX_MEMBERS = 12, 10
_SHRINKING = 0.7  # a sequence whose changes keep more than this share is given up
_LEARNING_SIZES, _MAX_LEARNT_ENTRIES = (60, 240), 5_000_000


def _size(errors: np.ndarray, values: np.ndarray) -> float:
    """That of the worst entry's errors, in the sds of its `values`. Each has a row a draw."""
    errors, values = (np.ma.masked_invalid(x.astype(float)) for x in (errors, values))
    if not errors.count():
        return 0.0
    spread = values.std(axis=0)
    least = (1e-6 if np.ma.ptp(values, axis=0).any() else _OF_ONE_POINT) * abs(values).max()
    unit = np.hypot(spread, _FLOOR * np.ma.median(spread)) + least + 1e-300
    return float((np.sqrt((errors**2).mean(axis=0)) / unit).max())


def _distance(one: np.ndarray, other: np.ndarray) -> float:
    if (np.isfinite(one) != np.isfinite(other)).any():
        return np.inf
    with np.errstate(invalid="ignore"):
        return _size(one.astype(float) - other, other)


def _agree(one: np.ndarray, other: np.ndarray) -> bool:
    return _distance(one, other) <= _TOLERANCE


def converged_swap(
    model: pm.Model, reference: Reference, outputs: Sequence[Variable], draws: Draws
) -> Swap:
    """The first member of the reference's sequence whose `outputs` the next one confirms."""
    tests = rows(draws, spaced(count(draws), _TESTS))

    reference.adapt(tests)

    def values(member: int) -> list[np.ndarray]:
        return batched(model, swapped(outputs, reference.at(member), model.basic_RVs))(tests)

    member, current, changes = 0, values(0), list[float]()
    while member < _MAX_MEMBERS and (member < 3 or changes[-1] < _SHRINKING * changes[-2]):
        try:
            following = values(member + 1)
        except ValueError:  # the next mesh would be too large
            break
        changes.append(max(map(_distance, current, following)))
        if changes[-1] <= _TOLERANCE:
            return reference.at(member)
        member, current = member + 1, following
    warnings.warn(
        f"The solutions behind {', '.join(x.name or 'a prediction' for x in outputs)} still change "
        "as the solver is refined, as they do at a point source. The finest one tried is used.",
        stacklevel=2,
    )
    return reference.at(member)


def correct_deterministics(
    fit: xr.DataTree, space: PointLayout, reference: Reference, variables: Sequence[Variable]
) -> None:
    """Make the fit's draws of these Deterministics the accurate solver's, as cheaply as will do."""
    model, points = space.model, space.points(fit)
    draws = space.draws(points)
    checked = {mark.op for mark in marks(model)}
    is_checked = all(mark.op in checked for mark in outermost_marks([*variables], model.basic_RVs))
    swap = reference.swap if is_checked else converged_swap(model, reference, variables, draws)
    solve = batched(model, swapped(variables, swap, model.basic_RVs), remote=True)
    arrays = [fit["posterior"][var.name].transpose("chain", "draw", ...) for var in variables]
    values = _accurate([*map(stacked, arrays)], points, draws, solve)
    for array, value in zip(arrays, values, strict=True):
        fit["posterior"][str(array.name)] = array.copy(data=value.reshape(array.shape))


def _accurate(
    cheap: list[np.ndarray], points: np.ndarray, draws: Draws, solve: OfDraws
) -> list[np.ndarray]:
    """The cheap values; or else those plus a regression of their error; or else every solve."""
    tests = spaced(len(points), _TESTS)
    pairs = zip(cheap, solve(rows(draws, tests)), strict=True)
    if all(_agree(old[tests], new) for old, new in pairs):
        return cheap
    for size in _LEARNING_SIZES:
        if 2 * (size := size + points.shape[1]) < len(points):
            taught = spaced(len(points), size)
            pairs = zip(cheap, solve(rows(draws, taught)), strict=True)
            learnt = [_regressed(points, old, taught, new) for old, new in pairs]
            if len(found := [x for x in learnt if x is not None]) == len(cheap):
                return found
    return solve(draws)


def _regressed(
    points: np.ndarray, cheap: np.ndarray, taught: np.ndarray, accurate: np.ndarray
) -> np.ndarray | None:
    """All the accurate values, from those at `taught`; None if that would miss too much."""
    if _agree(cheap[taught], accurate):
        return cheap
    flat, accurate = cheap.reshape(len(cheap), -1), accurate.reshape(len(accurate), -1)
    is_regular = np.isfinite(flat).all() and np.isfinite(accurate).all()
    if not is_regular or accurate.dtype.kind != "f" or accurate.size > _MAX_LEARNT_ENTRIES:
        return None
    regression, misses = regress(points[taught], flat[taught], accurate)
    return regression.corrected(points, flat) if _size(misses, accurate) <= _TOLERANCE else None
