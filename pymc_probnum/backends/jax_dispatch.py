"""Makes every `NativeOp` a differentiable JAX function. Importing this does not import JAX."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import pytensor
import wrapt
from pytensor.compile.mode import Mode, get_mode
from pytensor.graph import Apply, Constant, FunctionGraph, Variable
from pytensor.graph.traversal import truncated_graph_inputs

from .native_op import NativeOp, signature_of


def _funcify(op: NativeOp, node: Apply, **_: Any) -> Callable:
    import jax

    from . import xla

    pattern = op.connection_pattern(node)
    is_differentiable = [any(column) for column in zip(*pattern, strict=True)]

    @cache
    def passes(moved: tuple[int, ...]) -> tuple[Callable, Callable]:
        with jax.ensure_compile_time_eval():  # their constants outlive this trace
            return _passes(node, moved, is_differentiable)

    def run(*arrays: Any) -> list[Any]:
        pairs = zip(node.inputs, arrays, strict=True)
        exact = [var.data if _is_rounded(var) else x for var, x in pairs]
        outputs = xla.call(op, signature_of(node), exact)
        # Tapes and factors stay float64. The rest takes JAX's default, as its cotangent will.
        return [
            x.astype(float) if flag else x
            for x, flag in zip(outputs, is_differentiable, strict=True)
        ]

    def forward(*primals: Any) -> tuple[list[Any], dict]:
        moved = tuple(i for i, x in enumerate(primals) if x.perturbed)
        results = passes(moved)[0](*(x.value for x in primals))
        # The keys of a dictionary are static, so `moved` survives tracing.
        return list(results[: len(node.outputs)]), {moved: results[len(node.outputs) :]}

    def backward(residuals: dict, cotangents: Sequence[Any]) -> tuple[Any, ...]:
        ((moved, saved),) = residuals.items()
        seeds = [
            jax.numpy.zeros(c.shape) if isinstance(c, jax.custom_derivatives.SymbolicZero) else c
            for c, flag in zip(cotangents, is_differentiable, strict=True)
            if flag
        ]
        gradients = dict(zip(moved, passes(moved)[1](*saved, *seeds), strict=True))
        return tuple(gradients.get(i) for i in range(len(node.inputs)))

    differentiable = jax.custom_vjp(run)
    differentiable.defvjp(forward, backward, symbolic_zeros=True)

    def function(*arrays: Any) -> Any:
        inputs = [
            x if any(row) else jax.lax.stop_gradient(x)
            for x, row in zip(arrays, pattern, strict=True)
        ]
        outputs = [
            x if flag else jax.lax.stop_gradient(x)
            for x, flag in zip(differentiable(*inputs), is_differentiable, strict=True)
        ]
        return tuple(outputs) if len(outputs) > 1 else outputs[0]

    return function


def _is_rounded(var: Variable) -> bool:
    """With 32-bit defaults JAX rounds a constant, which the graph still holds whole."""
    import jax

    return isinstance(var, Constant) and var.dtype == "float64" and not jax.config.jax_enable_x64


def _passes(
    node: Apply, moved: Sequence[int], is_differentiable: Sequence[bool]
) -> tuple[Callable, Callable]:
    """From the inputs to the outputs and residuals; from those and cotangents to gradients.

    Both come from one graph, so an Op's rewrites can make them share work, such as a tape.
    """
    from pytensor.link.jax.dispatch import jax_funcify

    from . import xla

    inputs = [var.type() for var in node.inputs]
    arguments = [
        var if _is_rounded(var) and i not in moved else x
        for i, (var, x) in enumerate(zip(node.inputs, inputs, strict=True))
    ]
    outputs = node.op(*arguments, return_list=True)
    seeds = {x: x.type() for x, flag in zip(outputs, is_differentiable, strict=True) if flag}
    gradients = pytensor.grad(
        None, [inputs[i] for i in moved], known_grads=seeds, disconnected_inputs="ignore"
    )
    graph = FunctionGraph([*inputs, *seeds.values()], [*outputs, *gradients], clone=False)
    # A callback copies its arrays, and copying a tape costs far more than solving again.
    mode = get_mode("JAX") if xla.calls_directly() else Mode("jax", optimizer=None)
    mode.optimizer.rewrite(graph)
    outputs, gradients = graph.outputs[: len(outputs)], graph.outputs[len(outputs) :]
    residuals = _independent_of(list(seeds.values()), gradients)
    return (
        jax_funcify(FunctionGraph(inputs, [*outputs, *residuals])),
        jax_funcify(FunctionGraph([*residuals, *seeds.values()], gradients)),
    )


def _independent_of(seeds: list[Variable], gradients: list[Variable]) -> list[Variable]:
    """The variables that the gradients read, and that can be computed without the seeds."""
    frontier = truncated_graph_inputs(gradients, seeds)
    return [x for x in frontier if x not in seeds and not isinstance(x, Constant)]


wrapt.register_post_import_hook(
    lambda backend: backend.jax_funcify.register(NativeOp)(_funcify), "pytensor.link.jax.dispatch"
)
