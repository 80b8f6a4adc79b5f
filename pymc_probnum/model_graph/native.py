"""Graphs of a model, as kernels that hold today's data."""

from collections.abc import Sequence
from typing import Any

import pymc as pm
import pytensor
from pytensor.compile import SharedVariable
from pytensor.graph import Variable, ancestors

from pymc_probnum.backends.graph_kernel import LOWERED, GraphKernel, has_only_kernels
from pymc_probnum.compiler.ir import Unsupported

from .rewrite import substituted


def require_kernels(graphs: Sequence[Variable]) -> None:
    """Spares rewriting a graph that is sure to be `Unsupported`."""
    if not has_only_kernels(graphs):
        raise Unsupported("a solve that is no kernel")


@pytensor.config.change_flags(cxx="")  # or folding a constant would compile C
def native_function(
    inputs: Sequence[Variable], outputs: Sequence[Variable], add_entry: Any = None
) -> GraphKernel:
    """Like `pm.compile`, but it may raise `Unsupported`."""
    require_kernels(outputs)
    if any(None in var.type.shape for var in inputs):
        raise Unsupported("an input of unknown shape")
    shared = [var for var in ancestors(outputs) if isinstance(var, SharedVariable)]
    if not all(hasattr(var.type, "dtype") for var in shared):
        raise Unsupported("a random number")
    today = {var: var.type.make_constant(var.get_value()) for var in shared}
    function = pm.compile(
        inputs, substituted(outputs, today), mode=LOWERED, on_unused_input="ignore"
    )
    return GraphKernel(function.maker.fgraph, [x.type.shape for x in inputs], add_entry)
