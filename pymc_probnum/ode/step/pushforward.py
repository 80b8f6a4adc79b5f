"""Forward-mode derivatives of a `Function`."""

from collections.abc import Sequence

import pytensor.tensor as pt
from pytensor.graph import graph_replace
from pytensor.tensor import TensorVariable

from pymc_probnum.compiler.functions import Function, like, pull_back, shaped
from pymc_probnum.compiler.scalar_function import ScalarFunction


def pushforward(function: Function, positions: Sequence[int]) -> Function:
    """From the inputs and a tangent for each of `positions`, to the outputs and their tangents."""
    if isinstance(function, ScalarFunction):
        return function.forward_mode(positions)
    tangents = {i: like(function.inputs[i]) for i in positions}
    try:
        results = _transposed_pullback(function, tangents)
    except NotImplementedError:  # some Op has no second derivative, or none at all
        results = _by_jacobians(function, tangents)
    return Function([*function.inputs, *tangents.values()], [*function.outputs, *results])


def _transposed_pullback(
    function: Function, tangents: dict[int, TensorVariable]
) -> list[TensorVariable]:
    """A pullback is linear in its cotangent, so its own pullback is the pushforward."""
    cotangents = [like(var) for var in function.outputs]
    known = {var.copy(): seed for var, seed in zip(function.outputs, cotangents, strict=True)}
    pulled = pull_back(known, [function.inputs[i] for i in tangents])
    seeds = {var.copy(): seed for var, seed in zip(pulled, tangents.values(), strict=True)}
    zeros = {var: pt.zeros(var.type.shape) for var in cotangents}
    results = graph_replace(pull_back(seeds, cotangents), zeros, strict=False)
    return [shaped(x, var.type.shape) for x, var in zip(results, cotangents, strict=True)]


def _by_jacobians(function: Function, tangents: dict[int, TensorVariable]) -> list[TensorVariable]:
    """Dearer, but it needs only first derivatives. Without even those, no tangent matters."""
    try:
        terms = [
            pt.tensordot(function.jacobian(i)(*function.inputs), tangent, tangent.ndim)
            for i, tangent in tangents.items()
        ]
    except NotImplementedError:
        terms = []
    return [
        shaped(sum(terms, pt.zeros(var.type.shape)), var.type.shape) for var in function.outputs
    ]
