"""Rewrites by which separate models of one matrix share the work on it.

PyTensor merges their assembly and their factorisation by itself. It would still solve for each load
alone, and take each model's gradient back through the assembly alone.
"""

from collections import defaultdict
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.compile import optdb
from pytensor.graph import Apply, FunctionGraph, Variable
from pytensor.graph.replace import _vectorize_node
from pytensor.graph.rewriting.basic import graph_rewriter
from pytensor.tensor import TensorVariable
from pytensor.tensor.blockwise import vectorize_node_fallback
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.math import Dot, Sum
from pytensor.tensor.shape import Reshape, SpecifyShape

from .sparse_ops import Blocks, Gather, Outer, Scatter, indices
from .sparse_solve import CholeskySolve
from .stacks import StackSolve

MIN_LANES = 4  # fewer problems are solved faster one at a time


def _in_lanes(inputs: list[Any], loads: TensorVariable) -> TensorVariable:
    """`CholeskySolve` of all `inputs` but the last, for loads `(step, problem, unknown)`."""
    *tiles, factor, rows, columns, entries, coupling, _ = inputs
    which = pt.zeros(loads.shape[0], "uint32")
    couplings = entries[None][:0] if coupling.type.shape == (0,) else coupling[None]
    layout = *tiles, indices([]), factor, rows, columns  # with a factor, it needs no targets
    return StackSolve()(*layout, which, which, entries[None], couplings, loads)


def _is_coupled(node: Apply) -> bool:
    return node.inputs[-2].type.shape != (0,)


@_vectorize_node.register(CholeskySolve)
def _vectorize(op: CholeskySolve, node: Apply, *inputs: Any) -> Any:
    """A batch of loads for one matrix is one solve."""
    *others, loads = (new.ndim - old.ndim for new, old in zip(inputs, node.inputs, strict=True))
    if not any(others) and not loads:
        return op.make_node(*inputs)
    x, (*batch, steps, size) = inputs[-1], inputs[-1].type.shape
    is_static = None not in (size, *inputs[-3].type.shape)
    if any(others) or not is_static or (None not in batch and np.prod(batch) < MIN_LANES):
        return vectorize_node_fallback(op, node, *inputs)
    if _is_coupled(node):
        stacked = x.reshape((-1, x.shape[-2], size)).swapaxes(0, 1)
        solved = _in_lanes(list(inputs), stacked).swapaxes(0, 1)
    else:
        solved = op(*inputs[:-1], x.reshape((-1, size)))
    return [pt.specify_shape(solved.reshape(x.shape), (*batch, steps, size))]


def _siblings(fgraph: FunctionGraph) -> list[list[Apply]]:
    """The solves, in groups that differ only in their loads and do not wait for each other."""
    depths: dict[Variable, int] = defaultdict(int)
    groups = defaultdict(list)
    for node in fgraph.toposort():
        depth = max((depths[x] for x in node.inputs), default=0)
        if isinstance(node.op, CholeskySolve):
            depth += 1
            if None not in (shape := node.inputs[-1].type.shape):
                groups[depth, *node.inputs[:-1], shape].append(node)
        depths.update(dict.fromkeys(node.outputs, depth))
    return list(groups.values())


def _solve_together(fgraph: FunctionGraph, nodes: list[Apply]) -> None:
    inputs, loads = nodes[0].inputs, [node.inputs[-1] for node in nodes]
    rows = loads[0].type.shape[0]
    if len(nodes) * (1 if _is_coupled(nodes[0]) else rows) < MIN_LANES:
        return
    if _is_coupled(nodes[0]):
        solved = _in_lanes(inputs, pt.stack(loads, axis=1))
        parts = [solved[:, k] for k in range(len(nodes))]
    else:
        solved = _in_lanes(inputs, pt.concatenate(loads)[None])[0]
        parts = [solved[k * rows : (k + 1) * rows] for k in range(len(nodes))]
    for node, part in zip(nodes, parts, strict=True):
        fgraph.replace(node.out, node.out.type.filter_variable(part), reason="solve together")


def _is_linear(node: Apply, position: int) -> bool:
    """Whether `node` is linear in that input. These are the Ops that gradients pass through."""
    op = node.op
    if None in node.inputs[position].type.shape:  # two such inputs might not be alike
        return False
    if isinstance(op, Gather | Scatter | Blocks):
        return position == len(node.inputs) - 1
    if op == pt.switch:
        other = pt.get_underlying_scalar_constant_value(node.inputs[2], raise_not_constant=False)
        return position == 1 and not isinstance(other, Variable) and other == 0
    if op == pt.true_div or isinstance(op, DimShuffle | Sum | Reshape | SpecifyShape):
        return position == 0
    return op in (pt.mul, pt.neg) or isinstance(getattr(op, "core_op", op), Dot)


def _summed(terms: list[Variable], gradients: set[Variable], fgraph: FunctionGraph) -> list:
    """`terms`, with `f(a) + f(b)` as `f(a + b)` where `a` and `b` are among `gradients`."""
    groups, pending, result = defaultdict(list), list(terms), []
    while pending:
        term = pending.pop()
        node = term.owner
        is_private = term in gradients and len(fgraph.clients[term]) == 1
        places = [k for k, x in enumerate(node.inputs) if x in gradients] if is_private else []
        if places and node.op == pt.add:
            pending += node.inputs
        elif len(places) == 1 and _is_linear(node, k := places[0]):
            inputs = *node.inputs[:k], node.inputs[k].type, *node.inputs[k + 1 :]
            groups[node.op, k, inputs].append(node)
        else:
            result.append(term)
    for (op, k, inputs), nodes in groups.items():
        if len(nodes) == 1:
            result.append(nodes[0].out)
        else:
            total = pt.add(*_summed([node.inputs[k] for node in nodes], gradients, fgraph))
            result.append(op(*inputs[:k], total, *inputs[k + 1 :]))
    return result


def _sum_gradients_early(fgraph: FunctionGraph) -> None:
    gradients: set[Variable] = set()  # what follows from a derivative with respect to a matrix
    for node in fgraph.toposort():
        if not isinstance(node.op, Outer) and gradients.isdisjoint(node.inputs):
            continue
        gradients.update(node.outputs)
        clients = [client for client, _ in fgraph.clients[node.outputs[0]]]
        if node.op == pt.add and not (len(clients) == 1 and clients[0].op == pt.add):
            terms = _summed(node.inputs, gradients, fgraph)
            if not all(term in fgraph.variables for term in terms):
                total = node.out.type.filter_variable(pt.add(*terms))
                fgraph.replace(node.out, total, reason="sum gradients early")
                gradients.add(total)


@graph_rewriter
def _share_solves(fgraph: FunctionGraph) -> None:
    if not any(isinstance(node.op, CholeskySolve) for node in fgraph.apply_nodes):
        return
    groups = _siblings(fgraph)
    if any(len(nodes) > 1 for nodes in groups):
        _sum_gradients_early(fgraph)
    for nodes in groups:
        _solve_together(fgraph, nodes)


# Just after the first merge, while a gradient's graph is as it was written.
optdb.register("share_solves", _share_solves, "fast_run", position=0.3)
