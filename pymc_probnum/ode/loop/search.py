"""Finds the first moment in a step at which any of several gaps closes."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from pymc_probnum.compiler import arrays, flow, ir
from pymc_probnum.compiler.arrays import Array, elementwise
from pymc_probnum.compiler.flow import Variable, when
from pymc_probnum.compiler.ir import compare, select
from pymc_probnum.compiler.memory import Block
from pymc_probnum.compiler.scalars import floor, larger, smaller

from .vectors import holds_anywhere, shared_block

_SECANT_ITERATIONS, _MAX_ITERATIONS = 8, 200

# Intervals can overestimate for ever, as around a gap that stays at zero. So each piece that
# stays in doubt makes the shortest piece this much longer, which bounds the work.
_IMPATIENCE = 1.15


def any_closed(gaps: Array) -> Any:
    return holds_anywhere(lambda gap: compare("lt", gap, 0), gaps)


@dataclass(frozen=True)
class RootSearch:
    """Its moments are times since the step's start.

    Attributes:
        gaps: At a moment. One that is negative has closed.
        least_gaps: A lower bound on those between two moments.
        tolerance: How closely a root is bracketed.
    """

    gaps: Callable[[Any], Array]
    least_gaps: Callable[[Any, Any], Array]
    tolerance: Any

    def first_root(self, start: Any, stop: Any, gaps_at_start: Array) -> Any:
        """A moment just past it, or infinity if there is none.

        This marches through pieces that the bound proves clear, and halves one that is in doubt.
        """
        clear, end, width = Variable(start), Variable(stop), Variable(stop - start)
        root, shortest = Variable(np.inf), Variable(16 * self.tolerance)
        at_clear, ahead = (shared_block(*gaps_at_start.shape) for _ in range(2))
        arrays.assign(at_clear, gaps_at_start)
        with flow.loop() as leave_if:
            leave_if(~(clear.value < end.value))
            a, b = clear.value, smaller(clear.value + width.value, end.value)
            arrays.assign(ahead, self.gaps(b))
            has_root = any_closed(ahead)
            with when(flow.rarely(has_root)):
                end.value, root.value = self._bracket(a, b, at_clear, ahead)
            with when(ir.negate(has_root)):
                in_doubt = any_closed(self.least_gaps(a, b)) & (b - a > shortest.value)
                with when(flow.rarely(in_doubt)):
                    width.value = (b - a) / 2
                    shortest.value *= _IMPATIENCE
                with when(ir.negate(in_doubt)):
                    clear.value, width.value = b, 2 * (b - a)
                    arrays.assign(at_clear, ahead)
        return root.value

    def _bracket(self, a: Any, b: Any, at_a: Block, at_b: Block) -> tuple[Any, Any]:
        """The Illinois method, on whichever gap seems to close first. It overwrites `at_b`."""
        low, high, iterations = Variable(a), Variable(b), Variable(0.0)
        at_low, at_trial = (shared_block(*at_a.shape) for _ in range(2))
        arrays.assign(at_low, at_a)
        # An end that stays put twice running counts for half, which pulls the trials to it.
        bias, last_side = Variable(1.0), Variable(0.0)
        with flow.loop() as leave_if:
            width, n = high.value - low.value, iterations.value
            leave_if(~(width > self.tolerance) | (n >= _MAX_ITERATIONS))

            def secant(before: Any, after: Any) -> Any:
                return select(after < 0, before / (before - bias.value * after), 2.0)

            share = arrays.fold(smaller, 2.0, elementwise(secant, at_low, at_b))
            is_slow = (n >= _SECANT_ITERATIONS) & compare("eq", n, 2 * floor(n / 2))
            share = select((share >= 0) & (share <= 1) & ~is_slow, share, 0.5)
            inset = self.tolerance / 2
            trial = low.value + smaller(larger(share * width, inset), width - inset)
            arrays.assign(at_trial, self.gaps(trial))
            is_past = any_closed(at_trial)
            side = select(is_past, 1.0, -1.0)
            is_again = compare("eq", side, last_side.value)
            bias.value = select(is_again, bias.value * select(is_past, 2.0, 0.5), 1.0)
            last_side.value, iterations.value = side, n + 1
            with when(is_past):
                high.value = trial
                arrays.assign(at_b, at_trial)
            with when(ir.negate(is_past)):
                low.value = trial
                arrays.assign(at_low, at_trial)
        return low.value, high.value
