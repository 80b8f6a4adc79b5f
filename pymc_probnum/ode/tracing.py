"""Turns the user's functions into graphs, or says what to write instead."""

import inspect
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor.graph import Constant, Variable
from pytensor.graph.replace import graph_replace
from pytensor.graph.traversal import toposort
from pytensor.sparse import as_sparse_variable
from pytensor.tensor import TensorVariable
from pytensor.tensor.subtensor import AdvancedSubtensor, Subtensor
from pytensor.xtensor.type import XTensorVariable
from scipy import sparse

from pymc_probnum.compiler.capture import Captured, capture
from pymc_probnum.compiler.functions import placeholder, shaped
from pymc_probnum.forward import Observe
from pymc_probnum.inputs import as_numbers, as_tensor, current_shape, is_symbolic
from pymc_probnum.noise import Noise, Step

_STATE_NAMES, _TIME_NAMES = {"y", "z", "u", "x", "state", "states"}, {"t", "time"}
_ADVICE = (
    "It is called once, as rhs(t, y, *args), with symbolic tensors. Write it with operators, "
    "pytensor.tensor or pm.math: pt.switch(condition, a, b) for `if`, pt.exp for math.exp, and "
    "pt.maximum for max. Pass a sparse matrix in `args`."
)


@contextmanager
def _float64() -> Iterator[None]:
    with pytensor.config.change_flags(floatX="float64"):
        yield


in_float64 = _float64()  # as a decorator it starts afresh at each call, so calls may nest


def as_argument(value: Any) -> Any:
    """Arrays become tensors, so that a tensor can index them. The rest is passed on as it is."""
    if isinstance(value, XTensorVariable):
        return value.values
    if sparse.issparse(value):
        return as_sparse_variable(sparse.csr_matrix(value, dtype=float))
    if is_symbolic(value) or (array := as_numbers(value, "args")) is None:
        return value
    return pt.constant(array) if array.ndim or array.dtype.kind == "f" else array.item()


def _with_static_shape(value: Any) -> Any:
    if isinstance(value, TensorVariable) and (shape := current_shape(value)) is not None:
        return pt.specify_shape(value, shape)
    return value


def _pieces(value: Any) -> list[TensorVariable]:
    """The tensors in a tensor, or in nested sequences of tensors and numbers."""
    if isinstance(value, np.ndarray) and value.dtype == object:
        value = value.tolist()
    if isinstance(value, list | tuple):
        return [piece for entry in value for piece in _pieces(entry)]
    if value is None:
        raise TypeError("it returned None; does it lack a `return`?")
    return [as_tensor(value, "the result")]


def _try_constant_indices(outputs: Sequence[Variable]) -> None:
    """PyTensor would only notice an index that is out of range when the graph runs."""
    for node in toposort(outputs):
        if isinstance(node.op, Subtensor | AdvancedSubtensor):
            array, *indices = node.inputs
            if None not in array.type.shape and all(isinstance(i, Constant) for i in indices):
                zeros = np.broadcast_to(0, array.type.shape)
                node.op.perform(node, [zeros, *(i.data for i in indices)], [[None]])


def _require_time_first(rhs: Callable) -> None:
    if not callable(rhs):
        raise TypeError(
            f"`rhs` is a {type(rhs).__name__}, but a function rhs(t, y, *args) is needed."
        )
    names = [name.lower() for name in inspect.signature(rhs).parameters]
    if (
        len(names) > 1
        and names[0] not in _TIME_NAMES
        and (names[1] in _TIME_NAMES or (names[0] in _STATE_NAMES and names[1].startswith("_")))
    ):
        raise TypeError(
            f"`rhs` takes ({', '.join(names)}), but time must come first, as in SciPy's solve_ivp. "
            "Write rhs(t, y, *args), and pass the parameters in `args`."
        )


def state_length(rhs: Callable, args: Sequence[Any]) -> int:
    """The length of a vector state whose `y0` does not tell it."""
    for length in (None, *range(1, 65)):
        try:
            result = rhs(pt.dscalar(), pt.tensor(dtype="float64", shape=(length,)), *args)
        except (TypeError, ValueError):  # unpacking the state works for its true length alone
            continue
        if isinstance(result, list | tuple):
            return len(result)
        if result.type.shape[0] is not None and (length is None or result.type.shape[0] > 1):
            return result.type.shape[0]
        break
    raise ValueError(
        "The shape of `y0` is unknown, but must be fixed when the model is built. "
        "Declare it, as in pt.vector(shape=(2,)) or pt.specify_shape(y0, (2,))."
    )


@in_float64
def trace_field(rhs: Callable, shape: tuple[int, ...], args: Sequence[Any]) -> Captured:
    """The right-hand side, as a graph from `t` and the flat state to the flat derivative."""
    _require_time_first(rhs)
    t, z = placeholder(), placeholder(math.prod(shape))
    y = z if len(shape) == 1 else z.reshape(shape)
    try:
        try:
            pieces = _pieces(rhs(t, y, *args))
        except (TypeError, ValueError):
            # Unpacking needs a length, which a variable with dims or pm.Data does not declare.
            pieces = _pieces(rhs(t, y, *map(_with_static_shape, args)))
        _try_constant_indices(pieces)
    except Exception as error:
        raise TypeError(
            f"`rhs` failed for a state of shape {shape} and {len(args)} args, with "
            f"{type(error).__name__}: {error}\n{_ADVICE}"
        ) from error
    if all(piece.ndim == 0 for piece in pieces):
        derivative = pt.stack(pieces) if pieces else pt.zeros((0,))
    else:
        derivative = pt.concatenate([piece.ravel() for piece in pieces])
    returned = pieces[0] if len(pieces) == 1 else derivative
    _require_shape(
        returned, shape, {t: pt.constant(0.0, dtype="float64"), z: pt.ones(z.type.shape)}
    )
    return capture([t, z], [pt.specify_shape(derivative, z.type.shape)])


def _require_shape(result: TensorVariable, shape: tuple[int, ...], example: dict) -> None:
    given = result.type.shape
    if None in given:
        given = current_shape(graph_replace(result, example, strict=False))
    if given is None:
        return
    same_axes = [n for n in given if n != 1] == [n for n in shape if n != 1]
    if not (same_axes or given == (math.prod(shape),)):
        raise ValueError(
            f"`rhs` returned shape {given}, but `y0` has shape {shape}. "
            "Return one derivative for each state, in the same order."
        )


@in_float64
def trace_observe(
    observe: Observe | None, shape: tuple[int, ...]
) -> tuple[TensorVariable, Variable]:
    """A flat state, and what is measured of it, with a static shape."""
    z = placeholder(math.prod(shape))
    y = z if len(shape) == 1 else z.reshape(shape)
    try:
        measured = y if observe is None else as_tensor(observe(y), "observe")
    except Exception as error:
        raise TypeError(
            f"`observe` failed for a state of shape {shape}, with {type(error).__name__}: {error}\n"
            "It maps the state at one time to what is measured, as in lambda z: z[0] or pt.log."
        ) from error
    example = graph_replace(measured, {z: pt.ones(z.type.shape)}, strict=False)
    if (known := current_shape(example)) is None:
        raise ValueError("The shape of what `observe` returns is unknown; use pt.specify_shape.")
    return z, shaped(measured, known)


@in_float64
def trace_noise(noise: Noise, order: int, n_states: int) -> Captured:
    """From `t, h, cell, state, error, zeta` to the step's length and its increment."""
    t, h, cell = placeholder(), placeholder(), placeholder()
    state, error, zeta = (
        placeholder(n_states),
        placeholder(n_states),
        placeholder(noise.size(n_states)),
    )
    step = Step(t, h, cell, state, error, order)
    try:
        length = shaped(noise.length(step, zeta), ())[None]
        increment = pt.as_tensor(noise.increment(step, zeta))
        increment = shaped(increment + np.zeros(n_states), (n_states,))
    except (ValueError, AssertionError) as problem:
        raise ValueError(
            f"{type(noise).__name__} does not fit a state of {n_states} entries: {problem}"
        ) from problem
    strength = [] if noise.splitting is None else [shaped(noise.splitting, ())[None]]
    return capture([t, h, cell, state, error, zeta], [length, increment, *strength])
