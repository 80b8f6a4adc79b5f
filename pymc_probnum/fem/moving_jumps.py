"""Withholds the gradient in whatever moves a jump of a term.

A term is read at fixed points and times, so the solution is a staircase in the place of its jump,
and the slope of a stair says nothing of the whole. A comparison may also make a mere corner, whose
gradient is right. Only values tell the two apart, so they are tried when a gradient is asked for.
"""

from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor import scalar as ps
from pytensor.compile import optdb
from pytensor.gradient import grad_undefined
from pytensor.graph import Apply, Op, Variable, ancestors
from pytensor.graph.replace import _vectorize_node
from pytensor.graph.rewriting.basic import in2out, node_rewriter
from pytensor.graph.traversal import explicit_graph_inputs, toposort, walk
from pytensor.tensor import TensorVariable
from pytensor.tensor.shape import Shape, Shape_i

from pymc_probnum.forward import serial_number, unlabelled
from pymc_probnum.inputs import INTERPRETED, current_shape, current_value, random_variables
from pymc_probnum.ode.rhs.expansion import ROUNDINGS
from pymc_probnum.ode.rhs.graph import Substitution, is_real, operation

_TRIALS, _GROWTH = 16, 3.0  # points, ever further from the start, in search of a flip
_FIRST_SHIFT = 0.05  # of a variable that has a start, as a share of it
_HALVINGS = 20  # a jump keeps its size from this many halvings to twice as many
_LEAST_JUMP = 1e-4  # as a share of the term; less is a guard against rounding

type Point = list[np.ndarray]


@dataclass(frozen=True, eq=False)
class Stair:
    """A comparison, a rounding or the like in a term.

    Attributes:
        level: Its result.
        movers: The variables from outside the term that it reads, if sampling changes them.
        reads_solution: If so, whatever changes the solution moves it too.
        term: What the user's functions gave.
        lengths: Of the axes of places and times. A stair with none is the same everywhere.
        name: The term's, for the message.
    """

    level: TensorVariable
    movers: list[TensorVariable]
    reads_solution: bool
    term: Sequence[TensorVariable]
    lengths: Collection[int] | None
    name: str

    @cached_property
    def jumps(self) -> bool:
        """Whether the term is discontinuous where the level changes."""
        free = _free_variables(self.term)
        if any(current_shape(unlabelled(var)) is None for var in free):
            return True  # there is no way to try it
        shape = current_shape(self.level)
        if self.lengths and shape is not None and not set(shape) & set(self.lengths):
            return False
        trial = _TriedTerm(self, free)
        for ends in pairwise(_points(free)):
            # A trial may leave the term's domain.
            with np.errstate(all="ignore"), suppress(IndexError, ValueError):
                if trial.effect(*ends) > 0:
                    return trial.keeps_its_size(*ends)
        return False

    def zero(self, solution: TensorVariable | None = None) -> TensorVariable:
        """To add to the term, or to the solution if it reads that."""
        return _Withheld(self)(*([solution] if self.reads_solution else self.movers))


def next_serial() -> int:
    """Any variable that is made from now on has a higher one."""
    return serial_number(pt.scalar())


def stairs(
    name: str,
    term: Sequence[TensorVariable],
    since: int,
    lengths: Collection[int],
    x: Any = None,
    t: Variable | None = None,
    unknowns: Collection[Variable] = (),
) -> list[Stair]:
    """Those made `since` a `next_serial` that the `unknowns` move, or any variable but `x`."""
    made = range(since, next_serial())  # an unpickled variable may have a higher one

    def is_given(var: Variable) -> bool:
        return serial_number(var) not in made

    def parents(var: Variable) -> list[Variable] | None:
        if var.owner is None or is_given(var) or isinstance(var.owner.op, Shape | Shape_i):
            return None
        return var.owner.inputs[1:] if _only_rejects(var.owner) else var.owner.inputs

    found = []
    for level in walk(term, parents):
        if parents(level) and _is_stair(level.owner):
            read = [*walk([level], parents)]
            given = (v for v in read if is_given(v) and v is not x and is_real(v))
            movers = [unlabelled(v) for v in given if _free_variables([v])]
            reads_solution = any(v in unknowns for v in read)
            if movers or reads_solution:
                axes = None if reads_solution or t in read else lengths
                found.append(Stair(level, movers, reads_solution, term, axes, name))
    return found


def _is_stair(node: Apply) -> bool:
    op = operation(node)
    if isinstance(op, Shape | Shape_i) or not any(map(is_real, node.inputs)):
        return False
    if (inner := getattr(op, "fgraph", None)) is not None:
        return any(map(_is_stair, toposort(inner.outputs)))
    is_rounding = isinstance(op, (*ROUNDINGS, ps.Sign, ps.Mod, ps.IntDiv))
    return is_rounding or not is_real(node.outputs[0])


def _only_rejects(node: Apply) -> bool:
    """Whether it is a choice between a value and NaN, which fails the solve."""
    return isinstance(operation(node), ps.Switch) and any(
        isinstance(value, np.ndarray) and np.isnan(value)
        for branch in node.inputs[1:]
        for value in [pt.get_underlying_scalar_constant_value(branch, raise_not_constant=False)]
    )


def _free_variables(graphs: Sequence[Variable]) -> list[Variable]:
    random = {rv for graph in graphs for rv in random_variables(graph)}
    free = random | set(explicit_graph_inputs(graphs))
    return [var for var in ancestors(graphs, blockers=random) if var in free]


def _points(free: Sequence[Variable]) -> Iterator[Point]:
    """Values that spread out from the start: slowly, where one is known."""
    rng, starts = np.random.default_rng(0), [current_value(unlabelled(var)) for var in free]

    def value(var: Variable, start: np.ndarray | None, reach: float) -> np.ndarray:
        normals = rng.normal(size=current_shape(unlabelled(var)) or ())
        if not is_real(var):
            return np.zeros_like(normals) if start is None else start
        if start is None:
            return reach * normals
        return start + _FIRST_SHIFT * np.sqrt(reach) * np.where(start, start, 1) * normals

    for reach in _GROWTH ** np.arange(_TRIALS):
        yield [value(*pair, reach) for pair in zip(free, starts, strict=True)]


class _TriedTerm:
    """A term as a function of its `free` variables, with one stair's level left free or held."""

    def __init__(self, stair: Stair, free: list[Variable]) -> None:
        values = pt.concatenate([part.ravel() for part in stair.term])
        held = stair.level.type()
        options = {"mode": INTERPRETED, "on_unused_input": "ignore", "allow_input_downcast": True}
        self._level, self._values = (
            pytensor.function(free, output, **options) for output in (stair.level, values)
        )
        self._held = pytensor.function(
            [held, *free], Substitution({stair.level: held})(values), **options
        )

    def effect(self, a: Point, b: Point) -> float:
        """How much the term at `b` owes to the change of level since `a`."""
        if np.array_equal(level := self._level(*a), self._level(*b)):
            return 0.0
        values, held = self._values(*b), self._held(level, *b)
        # The branch that is not taken may have no value there.
        shares = np.abs(values - held) / (np.abs(values) + np.abs(held))
        is_needed = np.isfinite(values) & ~np.isfinite(held)
        return np.nan_to_num(np.where(is_needed, 1.0, shares)).max()

    def keeps_its_size(self, a: Point, b: Point) -> bool:
        """Whether a change in the term does, as bisection closes in on a flip between these."""
        size, changes = np.fmax(np.abs(self._values(*a)), np.abs(self._values(*b))), []
        for _ in range(2):
            for _ in range(_HALVINGS):
                middle = [(p + q) / 2 for p, q in zip(a, b, strict=True)]
                is_first = self.effect(a, middle) >= self.effect(b, middle)
                a, b = (a, middle) if is_first else (middle, b)
            changes.append(np.abs(self._values(*a) - self._values(*b)))
        wide, narrow = changes
        return bool(((narrow > _LEAST_JUMP * size) & np.isclose(narrow, wide, 0.1, 0)).any())


class _Withheld(Op):
    """Zero, with no gradient in its inputs if the stair is a jump. It is dropped when compiling."""

    def __init__(self, stair: Stair) -> None:
        self.stair = stair

    def make_node(self, *movers: Variable) -> Apply:
        return Apply(self, movers, [pt.dscalar()])

    def perform(self, node: Apply, inputs: Sequence[Any], outputs: list[list[Any]]) -> None:
        outputs[0][0] = np.zeros(())

    def pullback(self, inputs: Any, outputs: Any, cotangents: Any) -> list[Variable]:
        if not self.stair.jumps:
            return [pt.zeros_like(x) for x in inputs]
        cause = "the solution" if self.stair.reads_solution else "a parameter"
        reason = (
            f"{self.stair.name} jumps at a place or a time that {cause} moves, so the solution is "
            "a staircase in the parameters. Smooth the jump, as by pt.sigmoid, or sample with a "
            "step that needs no gradient."
        )
        return [grad_undefined(self, i, x, reason) for i, x in enumerate(inputs)]


@_vectorize_node.register(_Withheld)
def _vectorize(op: _Withheld, node: Apply, *movers: Variable) -> Apply:
    return op.make_node(*movers)


@node_rewriter([_Withheld])
def _drop(fgraph: Any, node: Apply) -> list[Variable]:
    return [pt.constant(0.0, dtype="float64")]


# In every mode, since no backend has code for it.
_MODES = "fast_run", "fast_compile", "minimum_compile"
optdb.register("drop_withheld_gradients", in2out(_drop), *_MODES, position=0.06)
