"""Ops whose work is one Numba function of arrays."""

import hashlib
import inspect
from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any, ClassVar

import numba
import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor.gradient import disconnected_type
from pytensor.graph import Apply, Variable
from pytensor.link.numba.cache import CACHED_SRC_FUNCTIONS
from pytensor.link.numba.dispatch.basic import numba_njit, register_funcify_and_cache_key
from pytensor.tensor import TensorVariable

from . import interrupts
from .native_op import NativeOp, Signature, signature_of
from .numba_dispatch import source_digest

NUMBA_OPTIONS: dict[str, Any] = {"error_model": "numpy", "fastmath": {"contract", "reassoc"}}


class NumbaOp(NativeOp):
    """Runs `kernel`, which returns one new float64 array, and may call helpers in its folder.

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
        return _compiled(type(self).kernel, tuple((a.dtype, a.ndim) for a in arrays))(*arrays)

    def evaluate(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        return [self.run(*arrays)]

    def output_shapes(self, shapes: Sequence[Any]) -> list[tuple[Any, ...]]:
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


def _cache_key(kernel: Callable) -> str:
    folders = Path(inspect.getfile(kernel)).parent, Path(__file__).parent
    name = f"{kernel.__module__}.{kernel.__qualname__}"
    return hashlib.sha256((name + source_digest(*folders)).encode()).hexdigest()[:24]


@cache
def _compiled(kernel: Callable, signature: Signature) -> Callable:
    interrupts.listen()
    # The loosest array type accepts all others, so that each kernel is compiled once.
    types = tuple(
        numba.types.Array(numba.from_dtype(dtype), ndim, "A", readonly=True)
        for dtype, ndim in signature
    )
    CACHED_SRC_FUNCTIONS[kernel] = _cache_key(kernel)  # PyTensor's folder, under our key
    jit = partial(numba.njit, [types], nogil=True, **NUMBA_OPTIONS)
    try:
        return jit(cache=pytensor.config.numba__cache)(kernel)
    except OSError:  # the disk is full, or the cache is someone else's
        return jit()(kernel)


@register_funcify_and_cache_key(NumbaOp)
def _funcify(op: NumbaOp, node: Apply, **_: Any) -> tuple[Callable, str]:
    """Numba code needs no slot to call Numba code."""
    interrupts.listen()
    compiled = _compiled(type(op).kernel, signature_of(node))

    @numba_njit
    def call(*arrays: np.ndarray) -> np.ndarray:
        return compiled(*arrays)

    return call, _cache_key(type(op).kernel)
