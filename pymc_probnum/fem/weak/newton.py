"""Numba kernels that solve one weak form by Newton's method, and its adjoint equation.

Both keep a factorisation for as long as it serves: it is far dearer than a residual.
"""

from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
from numba.extending import register_jitable

from pymc_probnum.backends.numba_op import NUMBA_OPTIONS, compiled_apart
from pymc_probnum.linalg import lu

from .integrand import SPEED
from .sweep import Form, pull_back, residual

TOLERANCE = 1e-10  # on what is left to correct, as a share of each component's size
ROUNDING = 1e-6  # a correction that will not shrink is accepted below this
SINGULAR = 1e-3  # the error of a factorisation that cannot be used
CONTRACTION = 0.1  # an old factorisation must shrink the correction by this factor
SMALLEST_SHARE = 1e-5  # of the largest component; a smaller one may be nothing but rounding
MAX_FACTORISATIONS, MAX_ITERATIONS, LEAST_DAMPING = 60, 200, 1e-12
MAX_GRADUAL_FACTORISATIONS = 600


class Failure(IntEnum):
    NONE = 0
    NOT_FINITE = 1
    SINGULAR = 2
    NO_CONVERGENCE = 3


_NONE, _NOT_FINITE, _SINGULAR, _NO_CONVERGENCE = map(int, Failure)


class StageEquation(NamedTuple):
    """One equation for the solution: a steady one, or that of a step from `past`.

    Attributes:
        entries: Room for the Jacobian.
    """

    form: Form
    plan: Any
    entries: Any
    settings: Any
    past: Any
    load: Any
    is_linear: bool


@compiled_apart
def _factorise(stage: StageEquation, u: np.ndarray, storage: np.ndarray) -> tuple[int, np.ndarray]:
    """A `Failure`, and the residual."""
    entries = stage.entries
    excess = residual(stage.form, stage.settings, u, stage.past, stage.load, entries)
    if not np.isfinite(excess.sum() + entries.sum()):
        return _NOT_FINITE, excess
    error = lu.factorise(stage.plan, entries, len(u) // entries.shape[1], storage)
    return _NONE if error < SINGULAR else _SINGULAR, excess


@register_jitable(**NUMBA_OPTIONS)
def _sizes(x: np.ndarray, change: np.ndarray, m: int) -> np.ndarray:
    """Each component's, before or after the change."""
    squares = np.zeros(m)
    for c in range(m):
        for i in range(c, len(x), m):
            squares[c] += max(x[i] ** 2, change[i] ** 2)
    return squares + SMALLEST_SHARE**2 * squares.sum() + 1e-300


@register_jitable(**NUMBA_OPTIONS)
def _norm(change: np.ndarray, sizes: np.ndarray) -> float:
    total = 0.0
    for c in range(len(sizes)):
        squares = 0.0
        for i in range(c, len(change), len(sizes)):
            squares += change[i] ** 2
        total += squares / sizes[c]
    return np.sqrt(total)


@register_jitable(**NUMBA_OPTIONS)
def copy(x: np.ndarray, out: np.ndarray) -> None:
    """Numba takes seconds to compile `out[:] = x`."""
    for i in range(len(x)):
        out[i] = x[i]


@register_jitable(**NUMBA_OPTIONS)
def _subtract(x: np.ndarray, factor: float, y: np.ndarray, out: np.ndarray) -> None:
    for i in range(len(x)):
        out[i] = x[i] - factor * y[i]


@compiled_apart
def solve(
    stage: StageEquation, u: np.ndarray, storage: np.ndarray, may_reuse: bool
) -> tuple[int, int]:
    """Improves `u` in place. Returns a `Failure` and the number of factorisations.

    A step is damped until the next correction, by the same factorisation, is shorter. That is
    Deuflhard's test, which does not depend on how the equations are scaled.
    """
    m, none, trial = stage.entries.shape[1], stage.entries[:0], np.empty(len(u))
    form, settings, past, load = stage.form, stage.settings, stage.past, stage.load
    change, n_factorisations = np.empty(0), 0
    if may_reuse:
        change = lu.solve(stage.plan, storage, residual(form, settings, u, past, load, none), False)
    for _ in range(MAX_ITERATIONS):
        is_fresh = not may_reuse
        if is_fresh:
            failure, excess = _factorise(stage, u, storage)
            n_factorisations += 1
            if failure or n_factorisations > MAX_FACTORISATIONS:
                return failure or _NO_CONVERGENCE, n_factorisations
            change = lu.solve(stage.plan, storage, excess, False)
        sizes = _sizes(u, change, m)
        length, damping = _norm(change, sizes), 1.0
        if length == 0 or (stage.is_linear and storage[lu.ERROR] < TOLERANCE and length < np.inf):
            _subtract(u, 1.0, change, u)
            return _NONE, n_factorisations
        while True:
            _subtract(u, damping, change, trial)
            excess = residual(form, settings, trial, past, load, none)
            following = lu.solve(stage.plan, storage, excess, False)
            ratio = _norm(following, sizes) / length
            is_better = ratio < 1 - damping / 4
            if is_better or not is_fresh:
                break
            if length < ROUNDING:
                return _NONE, n_factorisations
            damping *= 0.5 if ratio < 10 else 0.1
            if damping < LEAST_DAMPING:
                return _NO_CONVERGENCE, n_factorisations
        if is_better:
            is_done = damping == 1 and ratio**2 * length < TOLERANCE * (1 - ratio)
            _subtract(trial, 1.0 * is_done, following, u)
            if is_done:
                return _NONE, n_factorisations
        change, may_reuse = following, ratio < CONTRACTION
    return _NO_CONVERGENCE, n_factorisations


@register_jitable(**NUMBA_OPTIONS)
def solve_gradually(stage: StageEquation, u: np.ndarray, storage: np.ndarray) -> tuple[int, int]:
    """As `solve`, for a long step in time: each shorter step's solution starts a longer one.

    The last is the step itself, so the result and its adjoint are those of `solve`.
    """
    speed, start, reached, stride, total = stage.settings[SPEED], u.copy(), 0.0, 1 / 16, 0
    failure = _NONE
    while total < MAX_GRADUAL_FACTORISATIONS and stride > 1e-3 * reached + LEAST_DAMPING:
        share = min(reached + stride, 1.0)
        stage.settings[SPEED] = speed / share
        failure, count = solve(stage, u, storage, False)
        total += count
        if failure:
            copy(start, u)
            stride /= 8
        elif share == 1:
            return _NONE, total
        else:
            start, reached, stride = u.copy(), share, 2 * stride
    return failure or _NO_CONVERGENCE, total


@compiled_apart
def solve_adjoint(
    stage: StageEquation,
    u: np.ndarray,
    storages: tuple[np.ndarray, np.ndarray],
    may_reuse: bool,
    results: tuple[np.ndarray, ...],
    transfer_bar: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """The adjoint, which cancels the cotangent in `results[0]` at the unknowns, or else NaN.

    Each correction to it is pulled back at once, which gives the next one's residual. A new
    factorisation goes into the second of `storages`. Also returns the one that was used last.
    """
    storage, spare = storages
    adjoint, m, last, is_fresh = np.zeros(len(u)), stage.entries.shape[1], np.inf, False
    for _ in range(MAX_ITERATIONS):
        if not may_reuse:
            if _factorise(stage, u, spare)[0]:
                break
            storage, last, is_fresh = spare, np.inf, True
        change = lu.solve(stage.plan, storage, -results[0], True)
        length = _norm(change, _sizes(adjoint, change, m))
        may_reuse = length <= CONTRACTION * last
        if length < TOLERANCE or (is_fresh and not may_reuse and length < ROUNDING):
            return adjoint, storage
        if may_reuse:
            pull_back(stage.form, stage.settings, (u, stage.past, change), results, transfer_bar)
            _subtract(adjoint, -1.0, change, adjoint)
            if (is_fresh or stage.is_linear) and storage[lu.ERROR] < TOLERANCE:
                return adjoint, storage
        elif is_fresh:
            break
        last = length
    return np.full(len(u), np.nan), storage
