"""An Op whose work is one Numba function of arrays, on every backend."""

import hashlib
import inspect
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, ClassVar

import numba
import numpy as np
import pytensor.tensor as pt
from pytensor.gradient import DisconnectedType, disconnected_type
from pytensor.graph import Apply, FunctionGraph, Op, Variable
from pytensor.link.numba.dispatch.basic import numba_njit, register_funcify_and_cache_key
from pytensor.tensor import TensorVariable

from .jax import register_jax

NUMBA_OPTIONS: dict[str, Any] = {"error_model": "numpy", "fastmath": {"contract", "reassoc"}}


class NumbaOp(Op):
    """Runs `kernel`, which returns one new float64 array.

    Index arrays are inputs, not part of the Op, so one compiled kernel serves every mesh. They
    come first: only the last `n_differentiable` inputs have gradients.
    """

    __props__: tuple[str, ...] = ()
    kernel: ClassVar[Callable[..., np.ndarray]]
    n_differentiable: ClassVar[int]

    def output_shape(self, *shapes: Any) -> tuple[Any, ...]:
        """The output's shape, from the inputs' static, symbolic or actual shapes."""
        raise NotImplementedError

    def gradients(
        self, inputs: Sequence[TensorVariable], output: TensorVariable, cotangent: TensorVariable
    ) -> list[TensorVariable]:
        """The cotangents of the differentiable inputs."""
        raise NotImplementedError(
            f"{type(self).__name__} has no derivative, so this model has no second derivatives. "
            "Take finite differences of its gradient."
        )

    def run(self, *arrays: np.ndarray) -> np.ndarray:
        return _compiled(type(self).kernel, *((a.dtype.name, a.ndim) for a in arrays))(*arrays)

    def make_node(self, *inputs: Any) -> Apply:
        tensors = [pt.as_tensor(value) for value in inputs]
        tensors = [x.astype("float64") if x.dtype.startswith("float") else x for x in tensors]
        shape = self.output_shape(*(x.type.shape for x in tensors))
        return Apply(self, tensors, [pt.tensor(dtype="float64", shape=shape)])

    def perform(self, node: Apply, inputs: list[np.ndarray], outputs: list[list[Any]]) -> None:
        outputs[0][0] = self.run(*inputs)

    def infer_shape(self, node: Apply, shapes: list[Any]) -> list[tuple[Any, ...]]:
        return [self.output_shape(*shapes)]

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        n_fixed = len(node.inputs) - self.n_differentiable
        return [[i >= n_fixed] for i in range(len(node.inputs))]

    def pullback(
        self, inputs: list[Variable], outputs: list[Variable], cotangents: list[Variable]
    ) -> list[Variable]:
        fixed = [disconnected_type() for _ in range(len(inputs) - self.n_differentiable)]
        if not self.n_differentiable:
            return fixed
        cotangent = pt.specify_shape(cotangents[0], outputs[0].type.shape)
        return fixed + self.gradients(inputs, outputs[0], cotangent)


@cache
def _compiled(kernel: Callable, *inputs: tuple[str, int]) -> Callable:
    # The loosest array type accepts all others, so that each kernel is compiled once.
    signature = tuple(
        numba.types.Array(numba.from_dtype(np.dtype(dtype)), ndim, "A", readonly=True)
        for dtype, ndim in inputs
    )
    return numba.njit([signature], cache=True, nogil=True, **NUMBA_OPTIONS)(kernel)


@register_funcify_and_cache_key(NumbaOp)
def _numba_kernel(op: NumbaOp, node: Apply, **_: Any) -> tuple[Callable, str]:
    kernel = type(op).kernel
    compiled = _compiled(kernel, *((x.type.dtype, x.type.ndim) for x in node.inputs))

    @numba_njit
    def call(*arrays: np.ndarray) -> np.ndarray:
        return compiled(*arrays)

    # PyTensor's cache does not look at source, so an upgrade must change the key.
    with open(inspect.getfile(kernel), "rb") as source:
        return call, hashlib.sha256(kernel.__name__.encode() + source.read()).hexdigest()


@register_jax(NumbaOp)
def _jax_kernel(op: NumbaOp, node: Apply, **_: Any) -> Callable:
    import jax
    from pytensor.link.jax.dispatch import jax_funcify

    def on_host(*arrays: Any) -> np.ndarray:
        typed = (np.asarray(a, x.type.dtype) for a, x in zip(arrays, node.inputs, strict=True))
        return op.run(*typed).astype(dtype, copy=False)

    @jax.custom_vjp
    def call(*arrays: Any) -> Any:
        result = jax.ShapeDtypeStruct(op.output_shape(*(a.shape for a in arrays)), dtype)
        return jax.pure_callback(on_host, result, *arrays, vmap_method="sequential")

    def forward(*arrays: Any) -> tuple[Any, Any]:
        output = call(*arrays)
        return output, (*arrays, output)

    def backward(saved: Any, cotangent: Any) -> tuple[Any, ...]:
        *inputs, output, seed = (x.type() for x in (*node.inputs, *node.outputs, *node.outputs))
        pulled = op.pullback(inputs, [output], [seed])
        connected = [x for x in pulled if not isinstance(x.type, DisconnectedType)]
        graph = FunctionGraph([*inputs, output, seed], connected, clone=True)
        gradients = jax_funcify(graph)(*saved, cotangent) if connected else ()
        return (None,) * (len(pulled) - len(connected)) + tuple(gradients)

    dtype = jax.dtypes.canonicalize_dtype("float64")
    call.defvjp(forward, backward)
    return call
