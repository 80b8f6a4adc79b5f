"""Initial values that say how far they may be jittered.

PyMC's samplers all add uniform jitter of 1 to `initvals`, and no one argument turns it off for
all of them. So each value carries its own width into the graph of the initial point.
"""

from typing import Any

import numpy as np
from pytensor.compile import optdb
from pytensor.compile.ops import ViewOp
from pytensor.graph import Apply, FunctionGraph, Variable
from pytensor.graph.rewriting.basic import graph_rewriter
from pytensor.tensor import TensorVariable, _as_tensor_variable
from pytensor.xtensor.type import as_xtensor

from pymc_probnum.forward import unlabelled


class NarrowStart(np.ndarray):
    """An initial value with the `width` of its jitter. An array made from it has none.

    PyMC transforms a value of a `pymc.dims` variable only if it has that variable's dims.
    They are kept as `labels`, since xarray would read an attribute called `dims`.
    """

    width: np.ndarray | None = None
    labels: tuple[str, ...] | None = None

    @classmethod
    def at(cls, value: np.ndarray, width: Any, dims: tuple[str, ...] | None) -> "NarrowStart":
        start = np.array(value).view(cls)
        start.width, start.labels = np.asarray(width), dims
        return start

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return array[()] if return_scalar else array

    def __reduce__(self) -> Any:
        if self.width is None:
            return np.asarray(self).__reduce__()
        return self.at, (np.asarray(self), self.width, self.labels)

    def __deepcopy__(self, memo: Any) -> Any:
        return np.array(self) if self.width is None else self.at(self, self.width, self.labels)

    def __repr__(self) -> str:
        return repr(np.asarray(self))


class _JitterWidth(ViewOp):
    __eq__, __hash__ = object.__eq__, object.__hash__

    def __init__(self, width: np.ndarray) -> None:
        self.width = width


@_as_tensor_variable.register(NarrowStart)
def _marked(start: NarrowStart, *args: Any, **kwargs: Any) -> TensorVariable:
    value = _as_tensor_variable(np.asarray(start), *args, **kwargs)
    if start.width is not None:
        value = _JitterWidth(start.width)(value)
    return value if start.labels is None else as_xtensor(value, start.labels)


@graph_rewriter
def _narrow_jitter(fgraph: FunctionGraph) -> None:
    """Scale the first jitter that is added after each mark, and drop the marks."""
    marks = [node for node in fgraph.apply_nodes if isinstance(node.op, _JitterWidth)]
    if not marks:
        return
    # For the values, transformed or not, that have yet to meet their jitter.
    widths = {node.outputs[0]: node.op.width for node in marks}
    for node in fgraph.toposort():
        width = next((widths[x] for x in node.inputs if x in widths), None)
        if width is None:
            continue
        if (jitter := _jitter_among(node)) is None:
            widths |= dict.fromkeys(node.outputs, width)
        else:
            narrow = unlabelled(jitter) * width.astype(jitter.dtype)
            position = node.inputs.index(jitter)
            narrow = jitter.type.filter_variable(narrow)
            fgraph.change_node_input(node, position, narrow, reason="narrow jitter")
    for node in marks:
        fgraph.replace(node.outputs[0], node.inputs[0], reason="drop jitter width")


def _jitter_among(node: Apply) -> Variable | None:
    return next((x for x in node.inputs if (x.name or "").endswith("_jitter")), None)


optdb.register("narrow_jitter", _narrow_jitter, "fast_run", "fast_compile", position=-1)
