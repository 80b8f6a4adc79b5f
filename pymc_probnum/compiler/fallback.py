"""Runs a graph that cannot be lowered through PyTensor's own Numba code."""

from collections.abc import Sequence

import numba
import numpy as np
import pytensor
from pytensor.graph import Variable
from pytensor.link.numba.cache import compile_numba_function_src

from . import ir
from .arrays import assign
from .memory import Block


def call_through_numba(
    inputs: Sequence[Variable], outputs: Sequence[Variable], pointers: Sequence[ir.Value]
) -> None:
    """Write a call of the graph, given a pointer to each input and then to each output."""
    graph = pytensor.function(list(inputs), list(outputs), mode="NUMBA", on_unused_input="ignore")
    names = [f"p{i}" for i in range(len(pointers))]
    views = [
        f"carray({name}, {tuple(map(int, var.type.shape))})"
        for name, var in zip(names, [*inputs, *outputs], strict=True)
    ]
    copies = [f"{view}[...] = results[{i}]" for i, view in enumerate(views[len(inputs) :])]
    source = (
        f"def call({', '.join(names)}):\n"
        f"    try: results = graph({', '.join(views[: len(inputs)])})\n"
        "    except Exception: return\n"
        f"    {'; '.join(copies)}"
    )
    scope = {"graph": graph.vm.jit_fn, "carray": numba.carray}
    signature = numba.void(*[numba.types.CPointer(numba.float64)] * len(pointers))
    compiled = numba.cfunc(signature)(compile_numba_function_src(source, "call", scope))
    for var, pointer in zip(outputs, pointers[len(inputs) :], strict=True):
        assign(Block.over(pointer, var.type.shape), np.array(np.nan))  # stays if the graph raises
    ir.call("void", ir.external(compiled), *pointers)
