"""Reads from its graph whether an equation is linear. In doubt it is not, which only costs time."""

from collections.abc import Sequence

from pytensor import scalar as ps
from pytensor.compile.builders import OpFromGraph
from pytensor.graph import Apply, Variable
from pytensor.graph.traversal import toposort
from pytensor.tensor.basic import ExtractDiag, Split
from pytensor.tensor.math import Dot
from pytensor.tensor.shape import Shape, Shape_i

from pymc_probnum.ode.rhs.graph import ADDITIVE, is_real, operation


def is_affine(
    outputs: Sequence[Variable], unknowns: Sequence[Variable], clocks: Sequence[Variable] = ()
) -> bool:
    """Whether `outputs` are affine in the `unknowns`, with coefficients that no clock changes."""
    moved, timed = set(unknowns), set(clocks)
    for node in toposort(outputs):
        if isinstance(node.op, Shape | Shape_i):
            continue
        inputs = node.inputs[1:] if isinstance(operation(node), ps.Second) else node.inputs
        if not moved.isdisjoint(inputs):
            if not _is_affine(node, moved, timed):
                return False
            moved.update(node.outputs)
        elif not timed.isdisjoint(inputs):
            timed.update(node.outputs)
    return True


def _is_affine(node: Apply, moved: set[Variable], timed: set[Variable]) -> bool:
    op = operation(node)
    if isinstance(node.op, OpFromGraph):
        pairs = list(zip(node.op.fgraph.inputs, node.inputs, strict=True))
        inner = ([x for x, outer in pairs if outer in kind] for kind in (moved, timed))
        return is_affine(node.op.fgraph.outputs, *inner)
    if isinstance(op, ps.Mul | Dot | ps.TrueDiv):
        changing = [i for i, x in enumerate(node.inputs) if x in moved or x in timed]
        return changing == [0] if isinstance(op, ps.TrueDiv) else len(changing) == 1
    # What chooses between entries, such as a condition or an index, must not change.
    choices = [x for i, x in enumerate(node.inputs) if not is_real(x) or _is_condition(op, i)]
    is_linear = isinstance(op, (*ADDITIVE, ps.Sub, ps.Neg, ExtractDiag, Split))
    return is_linear and is_real(node.outputs[0]) and (moved | timed).isdisjoint(choices)


def _is_condition(op: object, position: int) -> bool:
    return isinstance(op, ps.Switch) and position == 0
