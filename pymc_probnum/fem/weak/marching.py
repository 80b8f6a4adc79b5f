"""The Ops that solve a weak form, step by step, and that differentiate the solve.

A step of the theta method solves for the stage `z = past + theta (u - past)`. A steady problem is
one step, at a speed of 0. Experiments take each step together, so they share its factorisation.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pytensor.tensor as pt
from numba.extending import register_jitable
from pytensor.tensor import TensorVariable

from pymc_probnum.backends.numba_op import NUMBA_OPTIONS, CallingOp, NumbaOp, compiled_apart
from pymc_probnum.linalg.sparse_ops import require_length
from pymc_probnum.linalg.tiling import TILE

from . import newton
from .integrand import CHUNK, SPEED, Integrand, kernel_of
from .newton import StageEquation
from .sweep import Form

# A solve's record begins with these, and goes on with the states and the last factorisation.
FAILURE, STEP, FACTORISATIONS = range(3)
_HEADER = 8
# The options.
THETA, IS_LINEAR, HAS_CONSTANT_MATRIX = range(3)
N_DIFFERENTIABLE = 6

_SAME_STEP = 1e-11  # steps that differ by this share differ by rounding
_contiguous = np.ascontiguousarray


@compiled_apart
def _unpacked(kernel: int, given: tuple) -> tuple[Form, tuple, np.ndarray]:
    order, starts, tile_columns, targets, rows, columns, nodes, slots, edge = given[:9]
    table, products, fixed, _, _, _, varying, shared, transfer = given[9:18]
    require_length(len(varying), len(fixed))
    form = Form(
        kernel,
        _contiguous(nodes),
        _contiguous(slots),
        _contiguous(table),
        _contiguous(products),
        _contiguous(fixed),
        _contiguous(varying),
        _contiguous(shared),
        _contiguous(edge),
        _contiguous(transfer),
    )
    tiling = _contiguous(order), _contiguous(starts), _contiguous(tile_columns)
    plan = (*tiling, _contiguous(targets), _contiguous(rows), _contiguous(columns))
    return form, plan, np.empty((len(rows), transfer.shape[1], transfer.shape[1]))


@register_jitable(**NUMBA_OPTIONS)
def _row(values: np.ndarray, step: int, experiment: int) -> np.ndarray:
    """An axis of length 1 serves all."""
    return values[min(step, len(values) - 1), min(experiment, values.shape[1] - 1)]


@register_jitable(**NUMBA_OPTIONS)
def _shares_matrix(settings: np.ndarray, options: np.ndarray, step: int, other: int) -> bool:
    """For a nonlinear problem, whether it is worth trying."""
    speed = settings[step, SPEED]
    is_as_long = abs(speed - settings[other, SPEED]) <= _SAME_STEP * speed
    return is_as_long and (step == other or options[HAS_CONSTANT_MATRIX] >= options[IS_LINEAR])


@register_jitable(**NUMBA_OPTIONS)
def _roughen(u: np.ndarray, is_free: np.ndarray) -> None:
    """For a flux that has no slope where the solution is flat or zero."""
    size = 0.0
    for i in range(len(u)):
        size = max(size, abs(u[i]))
    for i in range(len(u)):
        u[i] += is_free[i] * (0.1 * size or 1.0) * (0.5 + 0.618034 * i % 0.5)


@compiled_apart
def _solve(
    stage: StageEquation,
    start: np.ndarray,
    is_free: np.ndarray,
    u: np.ndarray,
    storage: np.ndarray,
    may_reuse: bool,
) -> tuple[int, int]:
    """Newton's method from `start` into `u`, with a second try where one can help."""
    newton.copy(start, u)
    failure, count = newton.solve(stage, u, storage, may_reuse)
    is_steady = stage.settings[SPEED] == 0
    if not failure or stage.is_linear or (is_steady and count > 1):
        return failure, count
    newton.copy(start, u)
    if is_steady:
        _roughen(u, is_free)
        failure, more = newton.solve(stage, u, storage, False)
    else:
        failure, more = newton.solve_gradually(stage, u, storage)
    return failure, count + more


def _march(kernel: int, *given: np.ndarray) -> np.ndarray:
    form, plan, entries = _unpacked(kernel, given[:18])
    settings, options, is_free = given[12:15]
    initial, loads, prescribed = given[18:]
    n_steps, (n_experiments, n) = len(settings), initial.shape
    require_length(n, len(is_free))
    end = _HEADER + (n_steps + 1) * initial.size
    record = np.empty(end + 2 * TILE * (len(plan[2]) + 1))
    states, storage = record[_HEADER:end].reshape(n_steps + 1, n_experiments, n), record[end:]
    record[:_HEADER], start = 0.0, np.empty(n)
    for e in range(n_experiments):
        for i in range(n):
            states[0, e, i] = initial[e, i]
    for k in range(n_steps):
        for e in range(n_experiments):
            past, u, given_values = states[k, e], states[k + 1, e], _row(prescribed, k, e)
            is_steady, is_linear = settings[k, SPEED] == 0, options[IS_LINEAR] > 0
            load, history = _row(loads, k, e).copy(), past[: 0 if is_steady else n]
            stage = StageEquation(form, plan, entries, settings[k].copy(), history, load, is_linear)
            may_reuse = e > 0 or (k > 0 and _shares_matrix(settings, options, k, k - 1))
            for i in range(n):
                start[i] = past[i] if is_free[i] else given_values[i]
            failure, count = _solve(stage, start, is_free, u, storage, may_reuse)
            record[FACTORISATIONS] += count
            if failure:
                record[FAILURE] = failure
                record[_HEADER:end] = np.nan
                return record
            for i in range(n if options[THETA] < 1 else 0):
                u[i] = past[i] + (u[i] - past[i]) / options[THETA]
        record[STEP] = k + 1
    return record


def _march_back(kernel: int, *given: np.ndarray) -> np.ndarray:
    form, plan, entries = _unpacked(kernel, given[:18])
    settings, options, is_free = given[12:15]
    varying, shared, transfer, initial, loads, prescribed, record, cotangent = given[15:]
    n_steps, (n_experiments, n), theta = len(settings), initial.shape, options[THETA]
    sizes = varying.size, shared.size, transfer.size, initial.size, loads.size, prescribed.size
    ends = np.cumsum(np.array(sizes))
    out = np.full(ends[5], np.nan if record[FAILURE] else 0.0)
    if record[FAILURE]:
        return out
    state_bar = out[ends[2] : ends[3]].reshape(initial.shape)
    loads_bar = out[ends[3] : ends[4]].reshape(loads.shape)
    prescribed_bar = out[ends[4] :].reshape(prescribed.shape)
    shared_bar, end = np.zeros(shared.size * CHUNK), _HEADER + (n_steps + 1) * initial.size
    states = _contiguous(record)[_HEADER:end].reshape(n_steps + 1, n_experiments, n)
    storage, spare = _contiguous(record)[end:], np.empty(len(record) - end)
    past, z, z_bar = np.empty(n), np.empty(n), np.empty(n)
    for k in range(n_steps - 1, -1, -1):
        for e in range(n_experiments):
            past_bar = state_bar[e]
            for i in range(n):
                past[i] = states[k, e, i]
                z[i] = (1 - theta) * past[i] + theta * states[k + 1, e, i]
                z_bar[i] = (past_bar[i] + cotangent[k + 1, e, i]) / theta
                past_bar[i] = (theta - 1) * z_bar[i]
            history = past[: n if settings[k, SPEED] else 0]
            load, is_linear = _row(loads, k, e).copy(), options[IS_LINEAR] > 0
            stage = StageEquation(form, plan, entries, settings[k].copy(), history, load, is_linear)
            may_reuse = e > 0 or _shares_matrix(settings, options, k, min(k + 1, n_steps - 1))
            results = z_bar, past_bar, out[: ends[0]], shared_bar
            adjoint, storage = newton.solve_adjoint(
                stage, z, (storage, spare), may_reuse, results, out[ends[1] : ends[2]]
            )
            if np.isnan(adjoint[0]):
                out[:] = np.nan
                return out
            load_bar, given_bar = _row(loads_bar, k, e), _row(prescribed_bar, k, e)
            for i in range(n):
                load_bar[i] -= adjoint[i]
                given_bar[i] += 0.0 if is_free[i] else z_bar[i]
    for e in range(n_experiments):
        for i in range(n):
            state_bar[e, i] += cotangent[0, e, i]
    for i in range(len(shared_bar)):
        out[ends[0] + i // CHUNK] += shared_bar[i]
    return out


def _states(*given: np.ndarray) -> np.ndarray:
    shape = len(given[12]) + 1, *given[18].shape
    return given[21][_HEADER : _HEADER + shape[0] * shape[1] * shape[2]].copy().reshape(shape)


def _signature(*more: str) -> str:
    axes = (1, 1, 1, 1, 1, 1, 3, 3, 2, 3, 2, 4, 2, 1, 1, 4, 1, 2, 2, 3, 3)
    names = (",".join(f"a{i}_{k}" for k in range(n)) for i, n in enumerate(axes))
    *inputs, output = (f"({x})" for x in (*names, *more))
    return f"{','.join(inputs)}->{output}"


def _size(shape: Sequence[Any]) -> Any:
    return None if any(n is None for n in shape) else math.prod(shape)


class _WithIntegrand(CallingOp):
    __props__ = ("integrand",)

    def __init__(self, integrand: Integrand) -> None:
        self.integrand = integrand

    def __str__(self) -> str:
        return type(self).__name__

    def callee(self) -> int:
        return kernel_of(self.integrand)


class March(_WithIntegrand):
    """The record of a solve. `Marched` accounts for its gradient.

    It takes a `BlockSystem`'s plan; a `Form`'s nodes, slots, edge, table, products and fixed
    values; each step's settings; the options; which values are free; the form's varying and shared
    values and transfer; the initial fields; and the loads and the stages' prescribed values, as
    `(step, experiment, unknown)`.
    """

    gufunc_signature = _signature("r")
    kernel = _march
    n_differentiable = 0

    def output_shape(self, *shapes: Any) -> tuple[Any, ...]:
        (n_tiles,), n_steps, size = shapes[2], shapes[12][0], _size(shapes[18])
        is_known = all(n is not None for n in (n_tiles, n_steps, size))
        return (_HEADER + (n_steps + 1) * size + 2 * TILE * (n_tiles + 1) if is_known else None,)


class MarchBack(_WithIntegrand):
    """From `March`'s inputs, its record and the states' cotangent, to all the gradients, joined."""

    gufunc_signature = _signature("r", "k,e,n", "g")
    kernel = _march_back

    def output_shape(self, *shapes: Any) -> tuple[Any, ...]:
        sizes = [_size(shape) for shape in shapes[-2 - N_DIFFERENTIABLE : -2]]
        return (None if any(size is None for size in sizes) else sum(sizes),)


class Marched(NumbaOp):
    """From `March`'s inputs and its record, to the fields `(node of time, experiment, unknown)`."""

    __props__ = ("integrand",)
    gufunc_signature = _signature("r", "k,e,n")
    kernel = _states
    n_differentiable = N_DIFFERENTIABLE + 1
    is_solver = True

    def __init__(self, integrand: Integrand) -> None:
        self.integrand = integrand

    def __str__(self) -> str:
        return type(self).__name__

    def output_shape(self, *shapes: Any) -> tuple[Any, ...]:
        n_steps = shapes[12][0]
        return None if n_steps is None else n_steps + 1, *shapes[18]

    def gradients(self, inputs: Any, output: Any, cotangent: Any) -> list[TensorVariable]:
        joined, gradients, start = MarchBack(self.integrand)(*inputs, cotangent), [], 0
        for x in inputs[-1 - N_DIFFERENTIABLE : -1]:
            size = math.prod(x.type.shape)
            gradients.append(joined[start : start + size].reshape(x.type.shape))
            start += size
        return [*gradients, pt.zeros_like(inputs[-1])]
