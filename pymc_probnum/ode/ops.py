"""The PyTensor Ops that solve an ODE and differentiate the solve."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import pytensor
from pytensor.compile import optdb
from pytensor.gradient import DisconnectedType, NullType, disconnected_type, grad_undefined
from pytensor.graph import Apply, FunctionGraph, Variable, ancestors
from pytensor.graph.rewriting.basic import in2out, node_rewriter
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.utils import safe_signature

from pymc_probnum.backends.kernel_op import KernelOp, Layout
from pymc_probnum.ode.loop.build import compile_kernels
from pymc_probnum.ode.rhs.expansion import unlocatable
from pymc_probnum.ode.rhs.graph import Moving

from .program import Program


class _ProgramOp(KernelOp):
    """`wanted` names the inputs whose gradients are computed; `taped`, whether a tape is passed."""

    __props__ = ("program", "wanted", "taped")
    entry: str

    def __init__(self, program: Program, wanted: tuple[str, ...] = (), taped: bool = False) -> None:
        self.program, self.wanted, self.taped = program, wanted, taped

    def __str__(self) -> str:
        return f"{type(self).__name__}({type(self.program.formula).__name__})"

    def kernel(self, inputs: tuple[Layout, ...]) -> int:
        own = inputs[: len(self.program.inputs)]
        return compile_kernels(self.program, own, self.wanted, self.taped)[self.entry]

    @property
    def _tape(self) -> list[Layout]:
        return [(self.program.tape_size,)] * self.taped


class Integrate(_ProgramOp):
    """From the program's inputs, to its rows and its report."""

    entry = "solve"
    is_solver = True

    def layouts(self, shapes: Sequence[Any]) -> tuple[list[Layout], list[Layout]]:
        return self.program.input_layouts(shapes), [*self.program.output_layouts, *self._tape]

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        others = [False] * (len(node.outputs) - 1)
        return [[entry.differentiable, *others] for entry in self.program.inputs]

    def pullback(self, inputs: list, outputs: list, cotangents: list) -> list[Variable]:
        if isinstance(cotangents[0].type, DisconnectedType):
            return [disconnected_type() for _ in inputs]
        entries, undefined = self.program.inputs, _undefined_gradients(self.program.form)
        wanted = tuple(x.name for x in entries if x.differentiable and x.name not in undefined)
        found = (
            Adjoint(self.program, wanted)(*inputs, cotangents[0], return_list=True)
            if wanted
            else []
        )
        gradients = dict(zip(wanted, found, strict=True))
        for i, entry in enumerate(entries):
            if entry.name in undefined:
                gradients[entry.name] = grad_undefined(self, i, inputs[i], undefined[entry.name])
        return [gradients.get(entry.name, disconnected_type()) for entry in entries]


class Adjoint(_ProgramOp):
    """From the program's inputs and the rows' cotangent, to the gradients that are wanted."""

    entry = "gradient"

    def layouts(self, shapes: Sequence[Any]) -> tuple[list[Layout], list[Layout]]:
        inputs = self.program.input_layouts(shapes)
        by_name = dict(zip(self.program.by_name, inputs, strict=True))
        outputs = [by_name[name] for name in self.wanted]
        return [*inputs, self.program.output_layouts[0], *self._tape], outputs

    def pullback(self, inputs: list, outputs: list, cotangents: list) -> list[Variable]:
        raise NotImplementedError(
            "The second derivative of an ODE's solution is not implemented, nor is forward-mode "
            "differentiation. For a Hessian, take finite differences of the gradient."
        )


@cache
def _undefined_gradients(program: Program) -> dict[str, str]:
    """The inputs whose gradient would be wrong, each with the reason."""
    graph = program.equation.graph.unfreeze()
    t, y, *parameters = graph.inputs
    derivative, conditions, _ = program.equation.split(graph.outputs)
    names = [entry.name for entry in program.parameters if entry.kind == "equation"]
    reasons = {}
    if parameters:
        total = sum(output.sum() for output in graph.outputs)
        options = {"disconnected_inputs": "ignore", "null_gradients": "return"}
        for name, gradient in zip(names, pytensor.grad(total, parameters, **options), strict=True):
            if isinstance(gradient.type, NullType):
                reasons[name] = gradient.type.why_null
    for node in unlocatable([derivative, *conditions], Moving(t, y)):
        read = set(ancestors(node.inputs))
        # If the state moves the jump, so does everything that moves the state.
        affected = [name for name, var in zip(names, parameters, strict=True) if var in read]
        affected = [x.name for x in program.inputs if x.differentiable] if y in read else affected
        reason = (
            f"The right-hand side can jump inside {node.op}, where the solver cannot see when. "
            "Write that part with comparisons and array operations."
        )
        reasons |= dict.fromkeys(affected, reason)
    return reasons


@node_rewriter([Adjoint])
def _share_forward_pass(fgraph: FunctionGraph, node: Apply) -> dict[Variable, Variable] | None:
    """Compute only the gradients that are used, from a tape that the solve leaves behind."""
    if node.op.taped:
        return None
    program, (*inputs, cotangent) = node.op.program, node.inputs
    used = {n: v for n, v in zip(node.op.wanted, node.outputs, strict=True) if fgraph.clients[v]}
    solves = (
        client
        for client, _ in fgraph.clients[inputs[0]]
        if isinstance(client.op, Integrate)
        and (client.op.program, client.inputs) == (program, inputs)
    )
    solve = next(solves, None)
    if solve is not None and solve.op.taped:
        *outputs, tape = solve.outputs
    else:
        *outputs, tape = Integrate(program, tuple(used), taped=True)(*inputs)
    gradients = Adjoint(program, tuple(used), taped=True)(
        *inputs, cotangent, tape, return_list=True
    )
    replacements = dict(zip(used.values(), gradients, strict=True))
    if solve is not None and not solve.op.taped:
        pairs = zip(solve.outputs, outputs, strict=True)
        replacements |= {old: new for old, new in pairs if fgraph.clients[old]}
    return replacements


@node_rewriter([Blockwise])
def _drop_unused_gradients(fgraph: FunctionGraph, node: Apply) -> dict[Variable, Variable] | None:
    if not isinstance(core := node.op.core_op, Adjoint):
        return None
    used = {n: v for n, v in zip(core.wanted, node.outputs, strict=True) if fgraph.clients[v]}
    if len(used) == len(core.wanted):
        return None
    depth = node.op.batch_ndim(node)
    ndims = [[var.ndim - depth for var in group] for group in (node.inputs, used.values())]
    smaller = Blockwise(Adjoint(core.program, tuple(used)), signature=safe_signature(*ndims))
    return dict(zip(used.values(), smaller(*node.inputs, return_list=True), strict=True))


# Modes ask for it by its tag. To ask for a name before it is registered would take that name.
optdb.register(
    "share_ode_solves",
    in2out(_share_forward_pass, _drop_unused_gradients),
    "fast_run",
    "ode_gradients",
    position=48,
)
