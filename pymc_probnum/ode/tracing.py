"""Turns the user's functions into graphs, or says what to write instead."""

import inspect
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor import scalar as ps
from pytensor.graph import Constant, Variable
from pytensor.graph.replace import graph_replace
from pytensor.graph.traversal import toposort
from pytensor.sparse import as_sparse_variable
from pytensor.tensor import TensorVariable
from pytensor.tensor.random.op import RNGConsumerOp
from pytensor.tensor.subtensor import AdvancedSubtensor, Subtensor
from pytensor.xtensor.type import XTensorVariable
from scipy import sparse

from pymc_probnum.compiler.capture import Captured, capture
from pymc_probnum.compiler.functions import placeholder, shaped
from pymc_probnum.forward import Observe, SigmaFunction, serial_number
from pymc_probnum.inputs import as_numbers, as_tensor, current_shape, is_symbolic
from pymc_probnum.noise import Noise, Step
from pymc_probnum.ode.rhs.graph import operation
from pymc_probnum.ode.rhs.indices import without_padding
from pymc_probnum.ode.rhs.matrices import with_products_first
from pymc_probnum.ode.rhs.overruns import guarded
from pymc_probnum.per_row import RowFunction, one_row

from .event import Event
from .mass import NO_MASS, Mass, require_index_one
from .program import EquationGraph

_STATE_NAMES, _TIME_NAMES = {"y", "z", "u", "x", "state", "states"}, {"t", "time"}
_ADVICE = (
    "It is called once, as {role}(t, y, *args), with symbolic tensors. Write it with operators, "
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


def as_tuple(args: Any) -> tuple[Any, ...]:
    if isinstance(args, Mapping):
        raise TypeError(
            "`args` is a mapping, but a tuple is needed: args=(a, b), or args=(mapping,)."
        )
    return tuple(args) if isinstance(args, tuple | list) else (args,)


def stand_in(
    value: Any, name: str, n_subjects: int | None
) -> tuple[TensorVariable, TensorVariable]:
    """A stand-in for one subject's value, and all the values."""
    values = as_argument(value)
    values = values if isinstance(values, TensorVariable) else as_tensor(values, name)
    shape = current_shape(values) or values.type.shape
    if not shape or (None not in (shape[0], n_subjects) and shape[0] != n_subjects):
        raise ValueError(
            f"`{name}` has shape {shape}, but needs a leading axis of {n_subjects} subjects, like "
            "`y0`. Pass what all subjects have in common as `shared`."
        )
    return pt.tensor(dtype=values.dtype, shape=shape[1:]), values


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


def _require_time_first(rhs: Callable, role: str) -> None:
    if not callable(rhs):
        raise TypeError(
            f"`{role}` is a {type(rhs).__name__}, but a function {role}(t, y, *args) is needed."
        )
    names = [name.lower() for name in inspect.signature(rhs).parameters]
    if (
        len(names) > 1
        and names[0] not in _TIME_NAMES
        and (names[1] in _TIME_NAMES or (names[0] in _STATE_NAMES and names[1].startswith("_")))
    ):
        raise TypeError(
            f"`{role}` takes ({', '.join(names)}), but time must come first, as in SciPy's "
            f"solve_ivp. Write {role}(t, y, *args), and pass the parameters in `args`."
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
def trace_equation(
    rhs: Callable, events: Any, shape: tuple[int, ...], args: Sequence[Any], mass: Mass = NO_MASS
) -> tuple[EquationGraph, list[TensorVariable]]:
    """The graph of the right-hand side and the events, and its parameters."""
    events = [events] if isinstance(events, Event) else events or []
    if not (isinstance(events, list | tuple) and all(isinstance(x, Event) for x in events)):
        raise TypeError(
            f"`events` is {events!r}, but must be a list of pmp.Event(condition, reset, direction)."
        )
    tracer = _Tracer(shape, args)
    derivative = mass.combined(tracer.state_like(rhs, "rhs"))
    conditions = [tracer.number(event.condition, "condition") for event in events]
    resets = [tracer.state_like(event.reset, "reset") for event in events if event.reset]
    outputs = [guarded(derivative, conditions, tracer.t, tracer.z), *conditions]
    outputs += [guarded(reset, [], tracer.t, tracer.z) for reset in resets]
    if has_mass := mass.matrix is not None:
        outputs.append(mass.times(tracer.z))
    if replacements := without_padding(outputs):
        outputs = graph_replace(outputs, replacements)
    captured = capture([tracer.t, tracer.z], with_products_first(outputs))
    require_index_one(captured, mass.constraints)
    directions = tuple(int(np.sign(event.direction)) for event in events)
    has_reset = tuple(event.reset is not None for event in events)
    graph = EquationGraph(captured.graph, directions, has_reset, has_mass, mass.constraints)
    return graph, captured.parameters


class _Tracer:
    """Calls functions of `(t, y, *args)`. `role` is what an error calls the function."""

    def __init__(self, shape: tuple[int, ...], args: Sequence[Any]) -> None:
        self.shape, self.args = shape, args
        self.t, self.z = placeholder(), placeholder(math.prod(shape))

    def _call(self, function: Callable, role: str) -> list[TensorVariable]:
        _require_time_first(function, role)
        y = self.z if len(self.shape) == 1 else self.z.reshape(self.shape)
        try:
            try:
                pieces = _pieces(function(self.t, y, *self.args))
            except (TypeError, ValueError):
                # Unpacking needs a length, which a variable with dims or pm.Data does not declare.
                pieces = _pieces(function(self.t, y, *map(_with_static_shape, self.args)))
            _try_constant_indices(pieces)
        except Exception as error:
            raise TypeError(
                f"`{role}` failed for a state of shape {self.shape} and {len(self.args)} args, "
                f"with {type(error).__name__}: {error}\n{_ADVICE.format(role=role)}"
            ) from error
        _refuse_new_randomness(pieces, role, since=self.t)
        return pieces

    def _shape_of(self, result: TensorVariable) -> tuple[int, ...] | None:
        if None not in result.type.shape:
            return result.type.shape
        example = {self.t: pt.constant(0.0, dtype="float64"), self.z: pt.ones(self.z.type.shape)}
        return current_shape(graph_replace(result, example, strict=False))

    def state_like(self, function: Callable, role: str) -> TensorVariable:
        """The function's result, as a flat vector with an entry for each state."""
        pieces = self._call(function, role)
        if all(piece.ndim == 0 for piece in pieces):
            vector = pt.stack(pieces) if pieces else pt.zeros((0,))
        else:
            vector = pt.concatenate([piece.ravel() for piece in pieces])
        if (given := self._shape_of(pieces[0] if len(pieces) == 1 else vector)) is not None:
            same_axes = [n for n in given if n != 1] == [n for n in self.shape if n != 1]
            if not (same_axes or given == self.z.type.shape):
                entry = "derivative" if role == "rhs" else "new value"
                raise ValueError(
                    f"`{role}` returned shape {given}, but `y0` has shape {self.shape}. "
                    f"Return one {entry} for each state, in the same order."
                )
        return pt.specify_shape(vector, self.z.type.shape)

    def number(self, function: Callable, role: str) -> TensorVariable:
        pieces = self._call(function, role)
        if (size := sum(math.prod(self._shape_of(piece) or ()) for piece in pieces)) != 1:
            raise ValueError(
                f"`{role}` returned {size} numbers, but one is needed. Make an Event for each."
            )
        (piece,) = pieces
        is_cast = piece.owner is not None and isinstance(operation(piece.owner), ps.Cast)
        if is_cast and piece.owner.inputs[0].dtype == "bool":
            raise TypeError(
                f"`{role}` returned a comparison, but a number that crosses zero is needed. "
                "For y[0] > level, write y[0] - level and direction=1."
            )
        return shaped(piece.reshape(()), ())


def _refuse_new_randomness(outputs: Sequence[Variable], role: str, since: Variable) -> None:
    """A variable that the function makes itself would be drawn once, and then stay constant."""
    for node in toposort(outputs):
        is_random = isinstance(node.op, RNGConsumerOp)
        if is_random and serial_number(node.outputs[0]) > serial_number(since):
            raise TypeError(
                f"`{role}` makes a random variable, but it is called only once. Make a random "
                "parameter outside it. For a stochastic differential equation, use "
                "pmp.RandomSolution with noise=pmp.AdditiveNoise(scale, exponent=0.5)."
            )


@in_float64
def trace_observe(
    observe: Observe | None, sigma: SigmaFunction | None, shape: tuple[int, ...]
) -> tuple[Captured, list[TensorVariable]]:
    """The graph of an `ObserveGraph`, and a vector along the rows for each number of theirs."""
    z = placeholder(math.prod(shape))
    results = [z if len(shape) == 1 else z.reshape(shape)]
    columns: dict[TensorVariable, TensorVariable] = {}
    for function in [observe or (lambda y: y), *([] if sigma is None else [sigma])]:
        function = RowFunction.of(function)
        own = {values: _from_columns(values, columns) for values in function.varying}
        results.append(function.at(results[-1], own))
        _refuse_new_randomness(results[-1:], function.role, since=z)
    if None in results[1].type.shape:
        raise ValueError("The shape of what `observe` returns is unknown; use pt.specify_shape.")
    width = math.prod(results[1].type.shape)
    outputs = [shaped(result.ravel(), (width,)) for result in results[1:]]
    return capture([z, *columns], outputs), [*columns.values()]


def _from_columns(
    values: TensorVariable, columns: dict[TensorVariable, TensorVariable]
) -> TensorVariable:
    """One row of `values`, made of stand-ins for single numbers, which join `columns`."""
    shape = one_row(values).type.shape
    numbers = {placeholder(): values[:, *index].astype("float64") for index in np.ndindex(shape)}
    columns |= numbers
    return pt.stack([*numbers]).reshape(shape).astype(values.dtype)


@in_float64
def trace_noise(noise: Noise, order: int, n_states: int) -> Captured:
    """From `t, h, cell, state, error, next_term, zeta` to the step's length and its increment."""
    t, h, cell = placeholder(), placeholder(), placeholder()
    state, error, next_term = (placeholder(n_states) for _ in range(3))
    zeta, step = placeholder(noise.size(n_states)), Step(t, h, cell, state, error, next_term, order)
    try:
        length = shaped(noise.length(step, zeta), ())[None]
        increment = pt.as_tensor(noise.increment(step, zeta))
        increment = shaped(increment + np.zeros(n_states), (n_states,))
    except (ValueError, AssertionError) as problem:
        raise ValueError(
            f"{type(noise).__name__} does not fit a state of {n_states} entries: {problem}"
        ) from problem
    strength = [] if noise.splitting is None else [shaped(noise.splitting, ())[None]]
    return capture([t, h, cell, state, error, next_term, zeta], [length, increment, *strength])
