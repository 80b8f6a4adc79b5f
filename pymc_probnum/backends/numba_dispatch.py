"""Calls a `NativeOp`'s kernel from PyTensor's Numba code.

That code knows the Op's slot only by name, so PyTensor's cache of it holds none of our kernels.
"""

import hashlib
from collections import Counter
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm
import numpy as np
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from pytensor.graph import Apply
from pytensor.link.numba.cache import compile_numba_function_src
from pytensor.link.numba.dispatch.basic import numba_njit, register_funcify_and_cache_key

from . import interrupts, runtime
from .native_op import NativeOp, Slot, signature_of, slot_for
from .runtime import REFUSAL, Outcome

_SLOTS_OF_FORM: Counter[str] = Counter()


@cache
def source_digest(*folders: Path) -> str:
    """For cache keys: Numba's ignore the source of helpers, and PyTensor's all source."""
    files = sorted(file for folder in folders for file in folder.glob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


@cache
def _symbol(slot: Slot, source: str) -> str:
    # A script that runs again names its slots alike, so its Numba code comes from the cache.
    recipe = f"{slot.signature}{source}{source_digest(Path(__file__).parent)}"
    form = hashlib.sha256(recipe.encode()).hexdigest()[:24]
    _SLOTS_OF_FORM[form] += 1
    symbol = f"pymc_probnum_{form}_{_SLOTS_OF_FORM[form]}"
    llvm.add_symbol(symbol, slot.table.ctypes.data)
    return symbol


def _invoker(symbol: str) -> Any:
    """`invoke(inputs, outputs)` calls the slot's kernel, or Python if it is for other shapes."""

    @intrinsic
    def invoke(typing: Any, inputs: Any, outputs: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            word = cgutils.intp_t
            inputs, outputs = (
                [
                    context.make_array(kind)(context, builder, array)
                    for kind, array in zip(kinds, cgutils.unpack_tuple(builder, group), strict=True)
                ]
                for kinds, group in zip(signature.args, arguments, strict=True)
            )
            buffers = [builder.ptrtoint(x.data, word) for x in [*inputs, *outputs]]
            lengths = [n for x in inputs for n in cgutils.unpack_tuple(builder, x.shape)]
            tables = [
                cgutils.alloca_once_value(builder, cgutils.pack_array(builder, words, word))
                for words in (buffers, lengths)
            ]
            table = runtime.external_words(builder, symbol)
            *kernels, slot = (builder.load(builder.gep(table, [word(i)])) for i in range(3))
            undone = word(int(Outcome.OTHER_SHAPES))
            outcome = cgutils.alloca_once_value(builder, undone)
            for kernel in kernels:
                with builder.if_then(builder.icmp_signed("==", builder.load(outcome), undone)):
                    result = runtime.call_and_raise(context, builder, kernel, [slot, *tables])
                    builder.store(result, outcome)
            return builder.load(outcome)

        return types.int64(inputs, outputs), generate

    return invoke


class _Length:
    """The source code for the length of an input's axis."""

    def __init__(self, position: int, axis: int) -> None:
        self.source = f"x{position}.shape[{axis}]"

    def __repr__(self) -> str:
        return self.source


def call_kernel(op: NativeOp, node: Apply, **_: Any) -> tuple[Callable, str]:
    """A Numba function of the node's inputs, and its cache key."""
    ndims = [var.type.ndim for var in node.inputs]
    shapes = [tuple(_Length(i, axis) for axis in range(n)) for i, n in enumerate(ndims)]
    inputs = [f"x{i}" for i in range(len(ndims))]
    outputs = [f"y{i}" for i in range(len(node.outputs))]
    contiguous = [f"contiguous({x})" if n else x for x, n in zip(inputs, ndims, strict=True)]
    allocations = [f"empty({shape})" for shape in op.output_shapes(shapes)]
    source = (
        f"({', '.join(inputs)}):\n"
        f"    {'; '.join(map('{} = {}'.format, outputs, allocations))}\n"
        f"    if invoke(({', '.join(contiguous)},), ({', '.join(outputs)},)) != {Outcome.DONE}:\n"
        "        raise ValueError(REFUSAL)\n"
        f"    return {', '.join(outputs)}"
    )
    interrupts.listen()
    slot = slot_for(op, signature_of(node))
    slot.table[0] = op.address([var.type.shape for var in node.inputs])
    symbol = _symbol(slot, source)
    scope = {"empty": np.empty, "contiguous": np.ascontiguousarray, "REFUSAL": REFUSAL}
    scope["invoke"] = _invoker(symbol)
    return numba_njit(compile_numba_function_src(f"def {symbol}{source}", symbol, scope)), symbol


register_funcify_and_cache_key(NativeOp)(call_kernel)
