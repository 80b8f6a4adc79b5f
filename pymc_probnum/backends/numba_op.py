"""Ops whose work is one Numba function of arrays."""

import hashlib
import inspect
from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any, ClassVar

import llvmlite.binding as llvm
import numba
import numpy as np
import pytensor
import pytensor.tensor as pt
from numba.core import cgutils
from numba.core.compiler_lock import global_compiler_lock
from numba.core.dispatcher import Dispatcher
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import intrinsic, lower_builtin
from pytensor.gradient import disconnected_type
from pytensor.graph import Apply, Variable
from pytensor.link.numba.cache import CACHED_SRC_FUNCTIONS
from pytensor.link.numba.dispatch.basic import numba_njit, register_funcify_and_cache_key
from pytensor.tensor import TensorVariable

from . import interrupts, runtime
from .native_op import NativeOp, Signature, signature_of
from .numba_dispatch import source_digest

NUMBA_OPTIONS: dict[str, Any] = {"error_model": "numpy", "fastmath": {"contract", "reassoc"}}


class NumbaOp(NativeOp):
    """Runs `kernel`, which returns one new float64 array, and may call helpers.

    Those must lie in its folder or in `linalg/`, which its cache key covers.
    Index arrays are inputs, not part of the Op, so one compiled kernel serves every mesh. They
    come first: only the last `n_differentiable` inputs have gradients. By default all count, so
    that an Op without `gradients` raises. Set 0 only if another Op accounts for the gradient.
    """

    __props__: tuple[str, ...] = ()
    kernel: ClassVar[Callable[..., np.ndarray]]
    n_differentiable: ClassVar[int | None] = None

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
        signature = tuple((a.dtype, a.ndim) for a in arrays)
        return _compiled(type(self).kernel, signature, False)(*arrays)

    def evaluate(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        return [self.run(*arrays)]

    def output_shapes(self, shapes: Sequence[Any]) -> list[tuple[Any, ...]]:
        return [self.output_shape(*shapes)]

    def _n_fixed(self, inputs: Sequence[Variable]) -> int:
        return 0 if self.n_differentiable is None else len(inputs) - self.n_differentiable

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        n_fixed = self._n_fixed(node.inputs)
        return [[i >= n_fixed] for i in range(len(node.inputs))]

    def pullback(
        self, inputs: list[Variable], outputs: list[Variable], cotangents: list[Variable]
    ) -> list[Variable]:
        fixed = [disconnected_type() for _ in range(self._n_fixed(inputs))]
        if self.n_differentiable == 0:
            return fixed
        cotangent = pt.specify_shape(cotangents[0], outputs[0].type.shape)
        return fixed + self.gradients(inputs, outputs[0], cotangent)


class CallingOp(NumbaOp):
    """Its kernel first takes the address of a generated one, to give to `call_kernel`."""

    def callee(self) -> int:
        raise NotImplementedError

    def run(self, *arrays: np.ndarray) -> np.ndarray:
        signature = tuple((a.dtype, a.ndim) for a in arrays)
        with global_compiler_lock:
            compiled, callee = _compiled(type(self).kernel, signature, True), self.callee()
        return compiled(callee, *arrays)


@intrinsic
def call_kernel(typing: Any, address: Any, buffers: Any, lengths: Any) -> Any:
    """In Numba code. `buffers` holds the addresses of the kernel's arrays."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pairs = zip(signature.args[1:], arguments[1:], strict=True)
        tables = [context.make_array(kind)(context, builder, x).data for kind, x in pairs]
        return runtime.call_and_raise(context, builder, arguments[0], [cgutils.intp_t(0), *tables])

    return numba.int64(numba.int64, buffers, lengths), generate


def _symbol(function: Callable, types: tuple) -> str:
    here = Path(__file__).parent
    folders = Path(inspect.getfile(function)).parent, here, here.parent / "linalg"
    recipe = f"{function.__module__}.{function.__qualname__}{types}{source_digest(*folders)}"
    return f"pymc_probnum_{hashlib.sha256(recipe.encode()).hexdigest()[:24]}"


def _array_types(signature: Signature) -> tuple[Any, ...]:
    """The loosest array type accepts all others, so that each kernel is compiled once."""
    return tuple(
        numba.types.Array(numba.from_dtype(dtype), ndim, "A", readonly=True)
        for dtype, ndim in signature
    )


@cache
def _compiled(kernel: Callable, signature: Signature, takes_address: bool) -> Dispatcher:
    types = _array_types(signature)
    if takes_address:
        types = (numba.int64, *types)
    if inspect.getfullargspec(kernel).varargs:
        types = (*types[:takes_address], numba.types.StarArgTuple(types[takes_address:]))
    return _jitted(kernel, types, nogil=True)


def _jitted(function: Callable, types: tuple, **options: Any) -> Dispatcher:
    """It also gives the function its symbol."""
    interrupts.listen()
    CACHED_SRC_FUNCTIONS[function] = symbol = _symbol(function, types)  # a file in PyTensor's cache
    jit = partial(numba.njit, [types], no_cfunc_wrapper=True, **NUMBA_OPTIONS, **options)
    try:
        jitted = jit(cache=pytensor.config.numba__cache)(function)
    except OSError:  # the disk is full, or the cache is someone else's
        jitted = jit()(function)
    (compiled,) = jitted.overloads.values()
    llvm.add_symbol(symbol, compiled.library.get_pointer_to_function(compiled.fndesc.mangled_name))
    return jitted


def _call_by_symbol(context: Any, builder: Any, jitted: Dispatcher, values: Sequence[Any]) -> Any:
    (signature,) = jitted.nopython_signatures
    result, types, convention = signature.return_type, signature.args, context.call_conv
    function = cgutils.get_or_insert_function(
        builder.module, convention.get_function_type(result, types), _symbol(jitted.py_func, types)
    )
    status, value = convention.call_function(builder, function, result, types, values)
    with cgutils.if_unlikely(builder, status.is_error):
        convention.return_status_propagate(builder, status)
    return value


@cache
def _helper(function: Callable, types: tuple) -> Dispatcher:
    return _jitted(function, types, no_cpython_wrapper=True)


def compiled_apart[F: Callable](function: F) -> F:
    """`register_jitable` for a large helper, which Numba would optimise again in every caller."""

    class Typing(AbstractTemplate):
        key = function

        def generic(self, types: tuple, keywords: dict) -> Any:
            return _helper(function, tuple(map(numba.types.unliteral, types))).nopython_signatures[
                0
            ]

    @lower_builtin(function, numba.types.VarArg(numba.types.Any))
    def call(context: Any, builder: Any, signature: Any, values: Sequence[Any]) -> Any:
        # Numba runs this before it loads a caller from its cache.
        context.active_code_library._reload_init.add(partial(_helper, function, signature.args))
        return _call_by_symbol(context, builder, _helper(function, signature.args), values)

    infer_global(function, numba.types.Function(Typing))
    return function


@register_funcify_and_cache_key(NumbaOp)
def _funcify(op: NumbaOp, node: Apply, **_: Any) -> tuple[Callable, str]:
    """Calls the kernel by a symbol. Linked in, it would be optimised again for each model."""
    interrupts.listen()
    kernel, signature, callee = type(op).kernel, signature_of(node), ""
    if isinstance(op, CallingOp):
        with global_compiler_lock:
            callee = _callee_symbol(op.callee())
    jitted = _compiled(kernel, signature, bool(callee))
    (typed,) = jitted.nopython_signatures
    result, kinds = typed.return_type, typed.args

    @intrinsic
    def invoke(typing: Any, arrays: Any) -> Any:
        def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
            pairs = zip(cgutils.unpack_tuple(builder, arguments[0]), arrays, strict=True)
            loose = _array_types(signature)
            values = [context.cast(builder, *x, to) for x, to in zip(pairs, loose, strict=True)]
            if isinstance(kinds[-1], numba.types.BaseTuple):
                values = [context.make_tuple(builder, kinds[-1], values)]
            if callee:
                values.insert(
                    0, builder.ptrtoint(runtime.external_words(builder, callee), cgutils.intp_t)
                )
            return _call_by_symbol(context, builder, jitted, values)

        return result(arrays), generate

    @numba_njit
    def call(*arrays: np.ndarray) -> np.ndarray:
        return invoke(arrays)

    return call, _symbol(kernel, kinds) + callee


@cache
def _callee_symbol(address: int) -> str:
    """A script that runs again numbers its kernels alike, so its Numba code is in the cache."""
    symbol = f"pymc_probnum_callee{_callee_symbol.cache_info().currsize}"
    llvm.add_symbol(symbol, address)
    return symbol
