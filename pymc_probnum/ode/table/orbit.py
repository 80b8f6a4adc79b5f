"""Writes the search for a periodic steady state: the limit of `y <- F(y)`, one interval's solve.

With the residual `r = F(y) - y` and the Jacobian `M` of `F`, the linearised map takes `y` to

    y + S r,    S = 1 + M + ... + M^(N-1)

in `N` intervals. Repeated squaring gives `S` and `M^N`. Once `M^N` has settled this is Newton's
step, so a long half-life costs no more than a short one. Where the linearisation proves poor, `N`
is cut, down to 1, which is exact. So the search follows the doses' own course: unlike Newton's
method alone, it is not drawn to unstable or negative states, and it keeps conserved totals.
"""

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from pymc_probnum.backends.interrupts import interrupted
from pymc_probnum.compiler import arrays, flow, ir
from pymc_probnum.compiler.arrays import Array, elementwise
from pymc_probnum.compiler.flow import Variable, when
from pymc_probnum.compiler.ir import compare, select
from pymc_probnum.compiler.memory import Block
from pymc_probnum.compiler.products import product
from pymc_probnum.compiler.scalars import absolute, larger, smaller
from pymc_probnum.ode.loop.build import KernelWriter
from pymc_probnum.ode.loop.settings import ErrorLimits
from pymc_probnum.ode.loop.subject import flat
from pymc_probnum.ode.loop.vectors import holds_anywhere, largest, one_hot, scaled
from pymc_probnum.ode.status import REPORT_COLUMNS, Status

_STEPS, _INDEX = map(REPORT_COLUMNS.index, ("steps", "index"))
_MAX_SOLVES = 200
# Intervals in one step. The longest resolves a half-life of some millions of them.
_FIRST_LIMIT, _LONGEST = 2.0**10, 2.0**28
_MAX_LONGEST = 3  # steps of that length, before a state counts as growing without end
_ROUNDING = 1e-15
_NEUTRAL = 1e-10  # a relative change in an interval that cannot be told from rounding
_NEGLIGIBLE = 1e-9  # of an entry's size
_SMALLEST = 1e-10  # of the dose or of `y0`: no entry is measured against less
_POOR, _GOOD = 0.5, 0.05  # errors of the linearisation, as shares of its step
_NUDGE = 1e-6  # see `_linearise`


def _relative(change: Array, scale: Array) -> Any:
    return largest(elementwise(operator.truediv, change, scale))


def _minus(a: Array, b: Array) -> Array:
    return arrays.snapshot(elementwise(operator.sub, a, b))


class OrbitSearch:
    """For one steady state.

    Args:
        writer: Of the program that solves for one interval.
        inputs: That program's, for this steady state alone.
        size: The amount that is given in an interval.
        is_steady: For each entry, 1 if it takes part, and 0 if it is `y0` as each interval begins.
    """

    def __init__(
        self,
        writer: KernelWriter,
        inputs: dict[str, Block],
        size: Any,
        is_steady: np.ndarray,
    ) -> None:
        self.writer, self.is_steady, (n,) = writer, is_steady, is_steady.shape
        self.origin, self.trial = flat(inputs["y0"]), arrays.copied(inputs["y0"])
        self.inputs = [*(inputs | {"y0": self.trial}).values()]
        self.end, self.report = Block.new((1, n)), Block.new((1, len(REPORT_COLUMNS)))
        self.tape = Block.new((writer.program.tape_size,))
        self.size = larger(size, largest(self.origin))
        limits = ErrorLimits(writer.program.control)
        self.tolerance = larger(10 * limits.greatest_rtol, 1e-8)
        self.floor = arrays.copied(
            elementwise(
                lambda atol: 10 * atol / self.tolerance + _SMALLEST * self.size + 1e-290,
                arrays.add(limits.atol, np.zeros(n)),
            )
        )
        # At the last point that stood. An entry `is_signed` once it has been negative.
        self.y, self.scale = arrays.copied(self.origin), arrays.copied(self.floor)
        self.residual, self.step, self.is_signed = (arrays.copied(np.zeros(n)) for _ in range(3))
        self.jacobian, self.sum, self.power = (arrays.copied(np.zeros((n, n))) for _ in range(3))
        self.intervals, self.limit = Variable(0.0), Variable(_FIRST_LIMIT)
        self.has_settled = Variable(False)

    def write(self, outputs: Sequence[Block]) -> None:
        """The outputs are those of `PeriodicState`."""
        status, solves = Variable(int(Status.NO_PERIODIC_STATE)), Variable(0)
        n_longest, n_close, steps = Variable(0), Variable(0), Variable(0.0)
        with flow.loop() as leave_if:
            self.writer.solve(*self.inputs, self.end, self.report, self.tape)
            solves.value += 1
            steps.value += self.report.at(0, _STEPS)
            outcome = ir.index(self.report.at(0, 0))
            is_solved, is_exact = compare("eq", outcome, 0), self.intervals.value <= 1
            with when(~is_solved & is_exact):
                status.value = outcome
            leave_if(~is_solved & is_exact)
            stands = self._judge(is_solved, is_exact)
            with when(stands):
                n_longest.value += ir.index(self.intervals.value >= _LONGEST)
                self._accept()
            self._extrapolate()
            n_close.value = select(stands & self._is_close(), n_close.value + 1, 0)
            # The gradient needs a smaller residual if a total is conserved.
            is_done = (n_close.value > ir.index(self._conserves())) & (solves.value > 1)
            status.value = select(is_done, 0, status.value)
            is_hopeless = (solves.value >= _MAX_SOLVES) | (n_longest.value >= _MAX_LONGEST)
            leave_if(is_done | is_hopeless | interrupted())
        self.report[0, _STEPS] = steps.value
        self._finish(status.value, *outputs)

    def _residual(self) -> Array:
        change = _minus(flat(self.end), flat(self.trial))
        return arrays.snapshot(elementwise(operator.mul, self.is_steady, change))

    def _sizes(self, *states: Array) -> Array:
        def entry(floor: Any, *values: Any) -> Any:
            return floor + larger(*map(absolute, values))

        return arrays.snapshot(elementwise(entry, self.floor, *states))

    def _judge(self, is_solved: Any, is_exact: Any) -> Any:
        """Whether the step to `trial` stands. Sets the limit for the next one."""
        scale = elementwise(larger, self.scale, self._sizes(flat(self.trial), flat(self.end)))
        scale, n = arrays.snapshot(scale), self.intervals.value
        surprise = _minus(self._residual(), product(self.power, self.residual))
        error = _relative(product(self.sum, surprise), scale) - self.tolerance
        moved = _relative(self.step, scale)
        stands = is_solved & (is_exact | (error <= _POOR * moved))
        grown = larger(n * select(error <= _GOOD * moved, 64.0, 2.0), self.limit.value)
        self.limit.value = select(stands, smaller(grown, _LONGEST), n / 4)
        return stands

    def _accept(self) -> None:
        y, end, n = flat(self.trial), flat(self.end), len(self.is_steady)
        is_signed = elementwise(
            lambda was, a, b: select((a < 0) | (b < 0), 1.0, was), self.is_signed, y, end
        )
        arrays.update(
            [self.y, self.residual, self.scale, self.is_signed],
            [y, self._residual(), self._sizes(y, end), is_signed],
        )
        cotangent, row = Block.new((1, n)), Block.new((1, n))
        for i in flow.count(n):
            arrays.assign(flat(cotangent), one_hot(n, i))
            self.writer.gradient(["y0"], True, *self.inputs, cotangent, self.tape, row)
            arrays.assign(self.jacobian[i], flat(row))
        takes_part = np.outer(self.is_steady, self.is_steady)
        masked = elementwise(lambda a, x: select(a > 0, x, 0.0), takes_part, self.jacobian)
        arrays.update([self.jacobian], [masked])

    def _extrapolate(self) -> None:
        """Double `intervals` for as long as that is safe and of use, and set the next `trial`."""
        n, across = len(self.is_steady), arrays.rearranged(self.scale, lambda at: at[:, None])
        arrays.update([self.sum, self.power, self.step], [np.eye(n), self.jacobian, self.residual])
        self.intervals.value, self.has_settled.value = 1.0, False
        with flow.loop() as leave_if:
            leave_if(self.has_settled.value | (2 * self.intervals.value > self.limit.value))
            square = arrays.snapshot(product(self.power, self.power))
            step = arrays.snapshot(arrays.add(self.step, product(self.power, self.step)))
            turns_negative = holds_anywhere(
                lambda y, dy, scale, is_signed: (y + dy < -_NEGLIGIBLE * scale) & (is_signed <= 0),
                *(self.y, step, self.scale, self.is_signed),
            )
            leave_if(turns_negative | ~(absolute(_trace(square)) < 4 * n))
            neutral = _NEUTRAL * self.intervals.value

            def is_changing(old: Any, new: Any, row_scale: Any, column_scale: Any) -> Any:
                matters = absolute(old) * column_scale + absolute(new) * column_scale
                change = absolute(new - old) > neutral * (absolute(old) + 1e-4)
                return change & (matters > _NEGLIGIBLE * row_scale)

            changes = holds_anywhere(is_changing, self.power, square, across, self.scale)
            drifts = _relative(product(square, self.residual), self.scale) > _NEUTRAL
            self.has_settled.value = ~(changes | drifts)
            total = arrays.add(self.sum, product(self.power, self.sum))
            arrays.update([self.sum, self.power, self.step], [total, square, step])
            self.intervals.value *= 2

        def moved(y: Any, dy: Any, residual: Any, is_signed: Any) -> Any:
            # Rounding must not wipe out an entry that may yet grow back.
            least = _ROUNDING * smaller(y, y + residual)
            return select(is_signed > 0, y + dy, larger(y + dy, least))

        trial = elementwise(moved, self.y, self.step, self.residual, self.is_signed)
        arrays.assign(flat(self.trial), trial)

    def _is_close(self) -> Any:
        """An entry that each interval forgets, such as an empty depot, need not repeat exactly."""
        tolerance = self.tolerance + _ROUNDING * self.intervals.value
        return (
            self.has_settled.value
            & (_relative(_minus(self.step, self.residual), self.scale) <= tolerance)
            & (largest(self.residual) <= tolerance * (largest(self.scale) + self.size))
        )

    def _conserves(self) -> Any:
        """Once it has settled, `M^N` projects onto the totals that are conserved."""
        return _trace(self.power) > 0.5

    def _finish(
        self, status: Any, state: Block, anchor: Block, gain: Block, memory: Block, report: Block
    ) -> None:
        found = flat(self.trial)
        back, scale = _minus(self.origin, found), self._sizes(self.origin, found)
        # If what is conserved is no fixed sum of entries, long steps have not kept it.
        is_lost = ~(_relative(product(self.power, back), scale) <= self.tolerance)
        status = select(compare("eq", status, 0) & is_lost, int(Status.NO_PERIODIC_STATE), status)
        arrays.assign(report, self.report[0])
        report[0] = status
        with when(compare("eq", status, 0)):
            arrays.update([state, memory], [found, self.power])
            self._linearise(back, scale, anchor, gain)
        with when(compare("ne", status, 0)):
            arrays.assign(state, np.array(math.nan))
            arrays.assign(anchor, self.origin)
            for matrix in (gain, memory):
                arrays.assign(matrix, np.zeros(()))
        with when(compare("eq", status, Status.NO_PERIODIC_STATE)):
            report[_INDEX] = self._most_restless()

    def _linearise(self, back: Array, scale: Array, anchor: Block, gain: Block) -> None:
        """By the implicit function theorem, with `P = M^N` and `R = S - N P`,

            dy = R dF(y) + P dy0 + P dF(y + e R (y0 - y)) / e,    for a small `e`.

        The last term is zero unless a conserved total has weights, such as volumes, that depend on
        the parameters. The first is taken at the same *anchor*, so that one solve serves both.
        """
        reduced = _minus(self.sum, scaled(self.intervals.value, self.power))
        direction = arrays.snapshot(product(reduced, back))
        nudge = _NUDGE / larger(_relative(direction, scale), 1.0)
        shift, weight = (select(self._conserves(), x, 0.0) for x in (nudge, 1 / nudge))
        arrays.assign(anchor, arrays.add(flat(self.trial), scaled(shift, direction)))
        arrays.assign(gain, arrays.add(reduced, scaled(weight, self.power)))

    def _most_restless(self) -> Any:
        """The compartment, from 1, that the last step changed most."""
        shares = arrays.copied(elementwise(operator.truediv, self.step, self.scale))
        best = Variable(0)
        for i in flow.count(shares.shape[0]):
            is_larger = absolute(shares.at(i)) > absolute(shares.at(best.value))
            best.value = select(is_larger, i, best.value)
        return best.value + 1


def _trace(matrix: Array) -> Any:
    return arrays.total(arrays.rearranged(matrix, np.diagonal))
