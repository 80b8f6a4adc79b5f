"""Finds a graph's forward models by their marks, and swaps them for others."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import pymc as pm
import pytensor.tensor as pt
from pytensor.compile.builders import OpFromGraph
from pytensor.compile.rewriting import inline_ofg_node
from pytensor.graph import Apply, Op, Variable, ancestors, vectorize_graph
from pytensor.graph.op import HasInnerGraph
from pytensor.graph.traversal import walk
from pytensor.tensor import TensorVariable

from pymc_probnum.distributions import InflatedNormalRV
from pymc_probnum.forward import ForwardModel, Solution
from pymc_probnum.inputs import current_shape

from .plain_normal import plain_normal
from .rewrite import rebuilt, substituted

type Swap = Callable[[ForwardModel], ForwardModel]


def unchanged(forward: ForwardModel) -> ForwardModel:
    """The swap that only switches solver noise off."""
    return forward


def nodes_of(kind: Any, outputs: Iterable[Variable], blockers: Sequence[Variable] = ()) -> list:
    """The nodes between `blockers` and `outputs` whose Op is of this `kind`."""
    stops = set(blockers)
    owners = (var.owner for var in ancestors(outputs, blockers) if var not in stops)
    return [node for node in dict.fromkeys(owners) if node and isinstance(node.op, kind)]


def marks(model: pm.Model) -> list[Apply]:
    """The marks of the forward models in the model's variables and potentials."""
    return nodes_of(Solution, exposed(model.basic_RVs + model.potentials))


def inflated_variables(model: pm.Model) -> list[TensorVariable]:
    """The model's `InflatedNormal` variables; each has its `.owner.op.law`."""
    return [rv for rv in model.basic_RVs if _is_inflated(rv.owner.op)]


def has_inflation(model: pm.Model, rv: Variable) -> bool:
    """Whether `rv` is an `InflatedNormal`, or a mixture or the like of one."""
    others = [x for x in model.basic_RVs if x is not rv]
    return any(_holds(node.op, _is_inflated) for node in nodes_of(Op, [rv], others))


def solver_noise(model: pm.Model) -> list[TensorVariable]:
    """The free variables that `RandomSolution` added."""
    nodes = nodes_of(Solution, model.basic_RVs + model.potentials + model.deterministics)
    normals = {_bindings(node).get(node.op.normals) for node in nodes}
    return [rv for rv in model.free_RVs if rv in normals]


def is_randomised(model: pm.Model) -> bool:
    """Whether the model has solver noise, sampled or integrated out."""
    return bool(solver_noise(model)) or any(has_inflation(model, rv) for rv in model.basic_RVs)


def _bindings(node: Apply) -> dict[Variable, Variable]:
    """What each parameter of a mark or an `InflatedNormal` has become at `node`."""
    parameters = node.op.parameters
    return dict(zip(parameters, node.inputs[len(node.inputs) - len(parameters) :], strict=True))


def reconnected(outputs: Iterable[Variable], node: Apply) -> list[TensorVariable]:
    """Graphs made by the forward model of `node`, reading the variables that `node` now reads."""
    replacements, batches = {}, {}
    for parameter, current in _bindings(node).items():
        if isinstance(current, TensorVariable) and current.ndim > parameter.ndim:
            replacements[parameter] = parameter.type()
            batches[replacements[parameter]] = current
        else:
            replacements[parameter] = parameter.type.filter_variable(current)
    outputs = substituted(outputs, replacements)
    return vectorize_graph(outputs, batches) if batches else outputs


def swapped(
    outputs: Iterable[Variable], swap: Swap, blockers: Sequence[Variable] = ()
) -> list[TensorVariable]:
    """`outputs`, with each forward model replaced by the noise-free solution of `swap(forward)`.

    Whatever depends on one is copied, but for `blockers`, which are left as they are.
    """
    return with_solutions(outputs, lambda node: solution_by(swap, node), blockers)


def solution_by(swap: Swap, node: Apply) -> TensorVariable:
    """The noise-free solution of the swapped forward model, to stand where the mark `node` does."""
    (old,), (new,) = node.outputs, reconnected([_solved(swap, node.op.forward)], node)
    if node.op.normals is not None and old.ndim > node.op.ndim:  # replicates of the noise
        return pt.broadcast_to(new, current_shape(old))
    return new


def _solved(swap: Swap, forward: ForwardModel) -> TensorVariable:
    """A simulator may hold forward models that do not follow its resolution: swap those too."""
    other = swap(forward)
    solution = other.solve()
    if other is forward or not (inner := _inner_forwards(solution)):
        return solution
    fixed = _inner_forwards(forward.solve()) & _inner_forwards(forward.at_level(1).solve()) & inner

    def rule(node: Apply) -> list[TensorVariable] | None:
        is_fixed = isinstance(node.op, Solution) and repr(node.op.forward) in fixed
        return [solution_by(swap, node)] if is_fixed else None

    return rebuilt([solution], rule, {x: x for x in solution.owner.inputs[1:]})[0]


def _inner_forwards(solution: TensorVariable) -> set[str]:
    """The discretisations of the forward models within a marked solution."""
    graph, *parameters = solution.owner.inputs
    return {repr(node.op.forward) for node in nodes_of(Solution, [graph], parameters)}


def with_solutions(
    outputs: Iterable[Variable],
    solution: Callable[[Apply], TensorVariable],
    blockers: Sequence[Variable] = (),
) -> list[TensorVariable]:
    """`outputs`, with `solution(node)` in place of each mark that is no part of another."""
    outputs = exposed(outputs, blockers)
    outermost = _outermost_marks(outputs, blockers)

    def rule(node: Apply) -> list[TensorVariable] | None:
        return [solution(node)] if node.op in outermost else None

    return rebuilt(outputs, rule, {x: x for x in blockers})


def without_inflation(
    outputs: Iterable[Variable], blockers: Sequence[Variable] = ()
) -> list[TensorVariable]:
    """`outputs`, with a plain normal variable about `solve()` for each `InflatedNormal`."""

    def rule(node: Apply) -> list[Variable] | None:
        if getattr(node.op, "inline_logprob", False) and _holds(node.op, _is_inflated):
            return without_inflation(inline_ofg_node(node), node.inputs)  # as in a CustomDist
        if not _is_inflated(node.op):
            return None
        old, seen = node.default_output(), node.op.law
        mean = seen.forward.measured(seen.forward.solve(), seen.observe)
        mean, sigma = reconnected([mean, seen.sigma_at(mean)], node)
        new = plain_normal(mean, sigma, node.op.size_param(node), old.dtype)
        return [new if x is old else x for x in node.outputs]

    return rebuilt(outputs, rule, {x: x for x in blockers})


def exposed(outputs: Iterable[Variable], blockers: Sequence[Variable] = ()) -> list[Variable]:
    """`outputs`, with the marks brought out of every Op that wraps a graph and can be opened."""

    def rule(node: Apply) -> list[Variable] | None:
        if isinstance(node.op, OpFromGraph) and _holds(node.op, _is_solve):
            return exposed(inline_ofg_node(node), node.inputs)
        return None

    return rebuilt(without_inflation(outputs, blockers), rule, {x: x for x in blockers})


def _holds(op: Op, is_kind: Callable[[Op], bool]) -> bool:
    """Whether `op` is of a kind, or wraps an Op that is."""
    op = getattr(op, "core_op", op)
    inner = op.fgraph.apply_nodes if isinstance(op, HasInnerGraph) else ()
    return is_kind(op) or any(_holds(node.op, is_kind) for node in inner)


def _is_inflated(op: Op) -> bool:
    return isinstance(op, InflatedNormalRV)


def _is_solve(op: Op) -> bool:
    return isinstance(op, Solution) or getattr(op, "is_solver", False)


def _outermost_marks(outputs: list[Variable], blockers: Sequence[Variable]) -> set[Op]:
    """The marks that are no part of another forward model. Refuses a solve that has none."""
    stops, found = set(blockers), set()

    def parents(var: Variable) -> list[Variable] | None:
        if var.owner is None or var in stops:
            return None
        return var.owner.inputs[1:] if isinstance(var.owner.op, Solution) else var.owner.inputs

    for var in walk(outputs, parents):
        if parents(var) is None:
            continue
        if isinstance(var.owner.op, Solution):
            found.add(var.owner.op)
        elif _holds(var.owner.op, _is_solve):
            raise ValueError(
                "The model depends on a solve that cannot be refined, because it is inside a scan, "
                "is differentiated, or did not come from solve(). Use solve() itself, or observe "
                "an InflatedNormal itself; ODE.batch and pt.vectorize make many solves at once."
            )
    return found
