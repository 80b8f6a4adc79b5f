"""Keeps the graph of a model with hundreds of scalar variables small.

PyMC gives each variable a graph for its transform, its Jacobian and its prior, and Numba would
compile them one by one. Here each is a single node, and a rewrite puts them all on one worksheet.
"""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor import scalar as ps
from pytensor.compile import optdb
from pytensor.graph import Apply, Constant, FunctionGraph, Op, Variable, ancestors
from pytensor.graph.replace import _vectorize_node
from pytensor.graph.rewriting.basic import graph_rewriter
from pytensor.tensor import TensorVariable
from pytensor.tensor.basic import Join, MakeVector
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.math import Sum
from pytensor.tensor.shape import Reshape, SpecifyShape
from pytensor.tensor.subtensor import Subtensor

from pymc_probnum.ode.rhs.graph import operation

from .formula import Evaluator, Formula, derivative, tensor_evaluator
from .worksheet import FillSheet, Worksheet


def function_of(x: Any, formula: Formula) -> TensorVariable:
    """A formula that has one name, with `x` for that name. It acts on each entry."""
    x = pt.as_tensor(x).astype("float64")
    return ScalarFormula(formula)(x) if x.ndim == 0 else _in_tensors(x, formula)


def _in_tensors(x: TensorVariable, formula: Formula) -> TensorVariable:
    return pt.second(x, tensor_evaluator(lambda _: x)(formula))


class ScalarFormula(Op):
    __props__ = ("formula",)

    def __init__(self, formula: Formula) -> None:
        self.formula = formula

    def __str__(self) -> str:
        return type(self).__name__

    def make_node(self, x: TensorVariable) -> Apply:
        return Apply(self, [x], [x.type()])

    def perform(self, node: Apply, inputs: Sequence[Any], outputs: list[list[Any]]) -> None:
        outputs[0][0] = np.array(Evaluator(lambda _: float(inputs[0]))(self.formula))

    def pullback(self, inputs: list, outputs: list, cotangents: list) -> list[TensorVariable]:
        return [cotangents[0] * function_of(inputs[0], derivative(self.formula))]


@_vectorize_node.register(ScalarFormula)
def _vectorize_formula(op: ScalarFormula, node: Apply, x: TensorVariable) -> list[TensorVariable]:
    return [function_of(x, op.formula)]


def _adds_scalars(node: Apply) -> bool:
    """A copy and a sum over no axes count, as sums of one term."""
    is_sum = isinstance(operation(node), ps.Add | ps.Identity | Sum)
    return is_sum and all(x.type.ndim == 0 for x in node.inputs)


def _is_formula(var: Variable) -> bool:
    return var.owner is not None and isinstance(var.owner.op, ScalarFormula)


def _rewrite(fgraph: FunctionGraph) -> None:
    _gather_formulas(fgraph)
    if any(isinstance(node.op, FillSheet) for node in fgraph.apply_nodes):
        for node in fgraph.toposort():
            if isinstance(node.op, MakeVector | Join) and node.out.ndim == 1:
                _rejoin(fgraph, node)


def _gather_formulas(fgraph: FunctionGraph) -> None:
    while any(isinstance(node.op, ScalarFormula) for node in fgraph.apply_nodes):
        formulas = [node for node in fgraph.toposort() if isinstance(node.op, ScalarFormula)]
        # One whose argument is computed from another's value has to wait for the next round.
        arguments = dict.fromkeys(node.inputs[0] for node in formulas)
        _gather(fgraph, [x for x in arguments if not any(map(_is_formula, ancestors([x])))])


def _gather(fgraph: FunctionGraph, arguments: list[Variable]) -> None:
    sheet = Worksheet()
    given = dict(zip(arguments, sheet.read(pt.stack(arguments), (len(arguments),)), strict=True))
    cells: dict[Variable, Any] = {}
    readers = []
    for node in [
        *fgraph.toposort(),
        *(fgraph.get_output_client(i)[0] for i in range(len(fgraph.outputs))),
    ]:
        known = [cells[x] for x in node.inputs if x in cells]
        if isinstance(node.op, ScalarFormula) and (known or node.inputs[0] in given):
            cell = known[0] if known else given[node.inputs[0]]
            cells[node.out] = sheet.evaluator(lambda _, cell=cell: cell)(node.op.formula)
        elif len(known) == len(node.inputs) > 0 and _adds_scalars(node):
            cells[node.out] = sheet.apply("add", *known)
        elif known:
            readers.append((node, known))
    # A sum reads one number and a stack one vector. The rest pick from a vector of their own.
    whole = {
        node: np.array(known if isinstance(node.op, MakeVector) else sheet.apply("add", *known))
        for node, known in readers
        if isinstance(node.op, MakeVector) or _adds_scalars(node)
    }
    picked = [
        (node, i)
        for node, _ in readers
        if node not in whole
        for i, x in enumerate(node.inputs)
        if x in cells
    ]
    *parts, entries = sheet.tensors(
        *whole.values(), np.array([cells[x.inputs[i]] for x, i in picked], int)
    )
    for position, (node, i) in enumerate(picked):
        fgraph.change_node_input(node, i, entries[position], reason="gather formulas")
    for (node, own), part in reversed([*zip(whole.items(), parts, strict=True)]):
        is_known = np.array([x in cells for x in node.inputs])
        others = [x for x in node.inputs if x not in cells]
        if others and own.ndim:
            order = np.argsort(np.argsort(~is_known, kind="stable"))
            part = pt.concatenate([part, pt.stack(others)])[order]
        elif others:
            part = pt.add(part, *others)
        fgraph.replace(node.out, part, reason="gather formulas")


def _origin(var: Variable) -> tuple[Variable, int | None]:
    """The vector of which `var` is one entry, and its position there; or `var` and None."""
    entry = var
    while entry.owner and isinstance(entry.owner.op, DimShuffle | Reshape | SpecifyShape):
        entry = entry.owner.inputs[0]
    if entry.owner and isinstance(entry.owner.op, Subtensor):
        vector, *indices = entry.owner.inputs
        if (
            vector.ndim == 1
            and vector.type.shape[0]
            and all(isinstance(x, Constant) for x in indices)
        ):
            found: list[list[Any]] = [[None]]
            positions = np.arange(vector.type.shape[0])
            entry.owner.op.perform(entry.owner, [positions, *(x.data for x in indices)], found)
            if found[0][0].size == 1:
                return vector, found[0][0].item()
    return var, None


def _rejoin(fgraph: FunctionGraph, node: Apply) -> None:
    """A sampler cuts its vector into the variables, and joins their gradients. Skip both."""
    pieces = []
    origins = zip(node.inputs, map(_origin, node.inputs), strict=True)
    for source, group in groupby(origins, lambda item: item[1][0]):
        variables, positions = zip(*((x, origin[1]) for x, origin in group), strict=True)
        if len(positions) < 2 or None in positions:
            pieces += variables
        elif positions == tuple(range(source.type.shape[0])):
            pieces.append(source)
        else:
            pieces.append(source[np.array(positions)])
    if len(pieces) < len(node.inputs):
        joined = pt.concatenate([*map(pt.atleast_1d, pieces)]).astype(node.out.dtype)
        fgraph.replace(node.out, joined, reason="rejoin entries")


# In every mode, and among the rewrites that PyMC applies before it takes a gradient.
_WHEN = "fast_run", "fast_compile", "minimum_compile"
optdb.register("gather_scalar_formulas", graph_rewriter(_rewrite), *_WHEN, position=0.06)
optdb["canonicalize"].register("gather_scalar_formulas_early", graph_rewriter(_rewrite))
