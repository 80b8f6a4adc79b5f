"""Initial values that say how far they may be jittered.

PyMC's samplers all add uniform jitter of 1 to `initvals`, and no one argument turns it off for
all of them. So each value carries its own width into the graph of the initial point.
"""

from typing import Any

import numpy as np
from pytensor.compile import optdb
from pytensor.compile.ops import ViewOp
from pytensor.graph import FunctionGraph
from pytensor.graph.rewriting.basic import graph_rewriter
from pytensor.tensor import TensorVariable, _as_tensor_variable


class NarrowStart(np.ndarray):
    """An initial value that knows how far it may be jittered."""

    mark: "_JitterWidth | None" = None

    @classmethod
    def at(cls, value: np.ndarray, name: str, width: np.ndarray) -> "NarrowStart":
        start = np.array(value).view(cls)
        start.mark = _JitterWidth(name, width)
        return start

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return array[()] if return_scalar else array

    def __reduce__(self) -> Any:
        if self.mark is None:
            return np.asarray(self).__reduce__()
        return self.at, (np.asarray(self), self.mark.variable, self.mark.width)

    def __deepcopy__(self, memo: Any) -> Any:
        rebuild, arguments, *_ = self.__reduce__()
        return np.array(self) if self.mark is None else rebuild(*arguments)

    def __repr__(self) -> str:
        return repr(np.asarray(self))


class _JitterWidth(ViewOp):
    __eq__, __hash__ = object.__eq__, object.__hash__

    def __init__(self, variable: str, width: np.ndarray) -> None:
        self.variable, self.width = variable, width


@_as_tensor_variable.register(NarrowStart)
def _marked(start: NarrowStart, *args: Any, **kwargs: Any) -> TensorVariable:
    value = _as_tensor_variable(np.asarray(start), *args, **kwargs)
    return value if start.mark is None else start.mark(value)


@graph_rewriter
def _narrow_jitter(fgraph: FunctionGraph) -> None:
    marks = [node for node in fgraph.apply_nodes if isinstance(node.op, _JitterWidth)]
    named = {var.name: var for var in fgraph.variables} if marks else {}
    for node in marks:
        fgraph.replace(node.outputs[0], node.inputs[0], reason="drop jitter width")
        if (jitter := named.pop(f"{node.op.variable}_jitter", None)) is not None:
            narrow = jitter.type.filter_variable(jitter * node.op.width.astype(jitter.dtype))
            for client, position in list(fgraph.clients[jitter]):
                fgraph.change_node_input(client, position, narrow, reason="narrow jitter")


optdb.register("narrow_jitter", _narrow_jitter, "fast_run", "fast_compile", position=-1)
