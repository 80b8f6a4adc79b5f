"""The slope `A` of an explicit step in its state, applied to matrices without being formed.

Each row costs about one step, so a covariance moves in quadratic time if `f` takes linear time.
"""

import math
from typing import Any

from pytensor.graph import Constant, Variable, graph_replace
from pytensor.graph.traversal import toposort
from pytensor.tensor import TensorVariable

from pymc_probnum.compiler.functions import Function, Map, like, shaped
from pymc_probnum.compiler.scalar_function import as_scalars
from pymc_probnum.compiler.sparsity import TooDense
from pymc_probnum.ode.methods.formula import Formula

from .jacobian import SparseJacobian
from .pushforward import pushforward
from .tangent import Dual
from .vector_field import VectorField

# With a row in each vector lane, entries one by one beat loops over arrays. They are slower to
# compile, so this many terms is the most for the arrays of `f`, and for a whole step.
_ROOM = 500


class Transition:
    def __init__(self, formula: Formula, f: VectorField, t: Any, h: Any, z: TensorVariable) -> None:
        linearised, v = pushforward(as_scalars(f.function, _ROOM), [1]), like(z)

        def on_duals(t: Any, x: Dual) -> Dual:
            return Dual(f(t, x.value), linearised(t, x.value, *f.parameters, x.tangent)[1])

        moved = shaped(formula.advance(on_duals, t, h, Dual(z, v)).tangent, z.type.shape)
        # All rows share the stages, which are therefore found once and passed in.
        self._shared = _constant_in(moved, v)
        inner = {var: like(var) for var in self._shared}
        self._of_row = Function([*inner.values(), v], [graph_replace(moved, inner)])
        n_stages = sum(node.op is linearised for node in toposort([moved]))
        if n_stages * linearised.length([True, True]) <= _ROOM:
            self._of_row = as_scalars(self._of_row, _ROOM)

    def of_rows(self, matrix: TensorVariable) -> TensorVariable:
        """`matrix @ A.T`."""
        return _each_row(self._of_row)(*self._shared, matrix)

    def of_covariance(self, matrix: TensorVariable) -> TensorVariable:
        """`A @ matrix @ A.T`. Its gradient holds only if the result is then symmetrised."""
        return _Congruence(self._of_row)(*self._shared, matrix)


def n_nonzeros(f: Function) -> float:
    """In its Jacobian."""
    try:
        return len(SparseJacobian(f).places)
    except TooDense:
        return math.inf


def _constant_in(output: TensorVariable, v: TensorVariable) -> list[Variable]:
    """What the part of a graph that depends on `v` reads from the rest."""
    moving = {v}
    read: dict[Variable, None] = {}
    for node in toposort([output]):
        if not moving.isdisjoint(node.inputs):
            read |= {x: None for x in node.inputs if not (x in moving or isinstance(x, Constant))}
            moving.update(node.outputs)
    return [*read]


def _each_row(of_row: Function) -> Map:
    return Map(of_row, [*[False] * (len(of_row.inputs) - 1), True], [True])


class _Congruence(Function):
    """A `Map` is quickest on columns, so a symmetric matrix is given and taken transposed."""

    def __init__(self, of_row: Function) -> None:
        *shared, v = of_row.inputs
        self.of_row, each_row = of_row, _each_row(of_row)
        matrix = like(v[:, None] * v)
        result = each_row(*shared, each_row(*shared, matrix.T).T).T
        super().__init__([*shared, matrix], [result])

    def lower(self, arguments: Any, used: Any) -> list[Any]:
        return self.inline(arguments, used)

    def pullback(self, inputs: list, outputs: list, cotangents: list) -> list[Variable]:
        """With a symmetric cotangent `G`, the two factors `A` get the same one, `G A P`."""
        *shared, matrix = inputs
        once = [False] * len(shared)
        each_row = Map(self.of_row.adjoint, [*once, True, True], [*once, True])
        pulled = each_row(*shared, matrix.T, cotangents[0].T)[-1]
        *shared_bar, matrix_bar = each_row(*shared, matrix.T, pulled.T)
        return [*(2 * x for x in shared_bar), matrix_bar.T]
