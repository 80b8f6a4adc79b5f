"""Whether a part of the right-hand side is switched off, as the wave in `(t < 1) * sin(w t)` is."""

from collections import defaultdict
from collections.abc import Sequence
from functools import reduce
from typing import Any

import pytensor.tensor as pt
from pytensor import scalar as ps
from pytensor.graph import Apply, Constant, Variable
from pytensor.graph.traversal import graph_inputs
from pytensor.tensor import TensorVariable

from .graph import Moving, Substitution, operation

_DEEPEST = 16  # nodes, past which no gate is sought
_NUDGE = 1e-6


class Gates:
    """The factors and conditions that the modes set, between each variable and `derivative`."""

    def __init__(
        self, derivative: TensorVariable, moving: Moving, parameters: Sequence[Variable]
    ) -> None:
        self._moving, self._parameters = moving, set(parameters)
        self._known: dict[Variable, Any] = {derivative: True}
        self._readers: dict[Variable, list[tuple[Apply, int]]] = defaultdict(list)
        for node in moving.nodes(derivative):
            for position in moving.among(node.inputs):
                self._readers[node.inputs[position]].append((node, position))
        # An amplitude of zero closes no gate, because the gradient in it needs what lies behind.
        self._nudged = Substitution(
            {x: x + _NUDGE * i**0.5 * (1 + abs(x)) for i, x in enumerate(parameters, 2)}
        )

    def is_open(self, var: Variable, depth: int = 0) -> Any:
        """False only where no entry of `var` has any effect. It is `True` if that is never so."""
        if var not in self._known:
            self._known[var] = depth >= _DEEPEST or self._by_any_path(var, depth)
        return self._known[var]

    def _by_any_path(self, var: Variable, depth: int) -> Any:
        paths = []
        for node, position in self._readers[var]:
            onward = len(node.outputs) > 1 or self.is_open(node.out, depth + 1)
            if not (gates := [x for x in (*self._at(node, position), onward) if x is not True]):
                return True
            paths.append(reduce(pt.and_, gates))
        return reduce(pt.or_, paths) if paths else True

    def _at(self, node: Apply, position: int) -> list[TensorVariable]:
        op, first = operation(node), node.inputs[0]
        if isinstance(op, ps.Switch) and position and self._is_gate(first):
            return [pt.any(pt.neq(first, 0) if position == 1 else pt.eq(first, 0))]
        factors = node.inputs if isinstance(op, ps.Mul) else [first] * isinstance(op, ps.TrueDiv)
        return [
            pt.any(pt.neq(x, 0) | pt.neq(self._nudged(x), 0)) for x in factors if self._is_gate(x)
        ]

    def _is_gate(self, var: Variable) -> bool:
        if var in self._moving:
            return False
        read = [x for x in graph_inputs([var]) if not isinstance(x, Constant)]
        return not self._moving.among(read) and not self._parameters.issuperset(read)
