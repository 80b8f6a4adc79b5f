"""When a table's doses arrive, and how much: the jumps of its occasions and of its steady states.

A dose has three *edges*. At its start a bolus is added or an infusion is turned on, and at its stop
that is turned off. The third lies at a steady state's row, and turns on the earlier infusions that
are still running there.

A steady state stands for doses at `time - k ii`, k >= 1. An edge with a `delay` of `n ii + phase`
recurs at that phase of each interval, and its last `n` repeats are still *pending* at the row.
"""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pytensor.tensor as pt
from pytensor.gradient import disconnected_grad
from pytensor.tensor import TensorVariable

from pymc_probnum.inputs import current_value, is_fixed
from pymc_probnum.ode.queue import queue_of
from pymc_probnum.ode.schedule import Jumps

from .arguments import Varying
from .records import MODELLED_DURATION, MODELLED_RATE, Records
from .running_total import RunningTotal

_RUNNING, _START, _STOP = range(3)
MAX_PENDING = 1000  # repeats of one edge
_MAX_JUMPS = 10_000_000
_ROUNDING = 1e-9  # of an interval


@dataclass(frozen=True)
class Edges:
    """A list of jumps, as far as it is known when the model is built.

    Attributes:
        owner: The occasion, or the steady state.
        time: Before any delay.
        row: That of the dose, or -1 for a jump that gives nothing.
        kind: Which edge of the dose it is.
        rank: The row that it goes just before, among those at its time.
        is_additional: Whether it comes from `addl`.
        is_wrapped: Whether it is delayed by its phase alone.
        needs: It happens only if so many repeats are pending.
    """

    owner: np.ndarray
    time: np.ndarray
    row: np.ndarray
    kind: np.ndarray
    rank: np.ndarray
    is_additional: np.ndarray
    is_wrapped: np.ndarray
    needs: np.ndarray

    @classmethod
    def of(cls, owner: np.ndarray, time: Any, row: Any = -1, **others: Any) -> "Edges":
        given = {"kind": _RUNNING, "rank": row, "is_additional": False, "is_wrapped": False}
        given |= {"owner": owner, "time": time, "row": row, "needs": 0, **others}
        return cls(**{name: np.broadcast_to(x, owner.shape) for name, x in given.items()})

    @classmethod
    def joined(cls, *parts: "Edges") -> tuple["Edges", np.ndarray]:
        """All in one list, and where each has gone. Its order spares the queue most sorting."""
        names = [field.name for field in fields(cls)]
        whole = {name: np.concatenate([getattr(x, name) for x in parts]) for name in names}
        is_spare = whole["needs"] > 0
        order = np.lexsort((whole["rank"], whole["time"], is_spare, whole["owner"]))
        return cls(**{name: x[order] for name, x in whole.items()}), np.argsort(order)


class Dosing(NamedTuple):
    """The jumps, and the rate into each infused compartment until each jump."""

    jumps: Jumps
    rates: TensorVariable | None


class Doses:
    """`modelled` holds `lag`, `bioavailability`, `rate` and `duration`, each by compartment.

    Its tensors have an entry for each dose's row, and then one for the jumps that give nothing.
    """

    def __init__(
        self, records: Records, n_states: int, modelled: Mapping[str, Mapping[int, Varying]]
    ) -> None:
        self.records, self.n_states, self._modelled = records, n_states, modelled
        self.rows = rows = np.flatnonzero(records.is_dose)
        self.infused = np.unique(records.compartment[records.rate != 0])
        self._entry = np.append(np.cumsum(records.is_dose) - 1, len(rows))  # by row, or -1
        kind, is_endless = self._column(records.rate), self._column(records.is_endless)

        lag = self._parameter("lag", records.is_dose & ~records.is_endless, 0.0)
        share = self._parameter("bioavailability", records.amount > 0, 1.0)
        rate = self._parameter("rate", records.rate == MODELLED_RATE, np.where(kind > 0, kind, 1))
        duration = self._parameter("duration", records.rate == MODELLED_DURATION, 1.0)
        self.amount = share * self._column(records.amount)
        is_valid = (lag >= 0) & (rate > 0) & (duration > 0)
        # These stay finite even so, or one subject's NaN would reach the gradient that all share.
        rate, duration = (pt.switch(is_valid, x, 1.0) for x in (rate, duration))
        is_timed = kind == MODELLED_DURATION
        self.rate = pt.switch(is_timed, self.amount / duration, rate) * (kind != 0)
        length = pt.switch(is_timed, duration, self.amount / rate) * (kind != 0)

        interval = self._column(records.interval * (records.steady > 0))
        self._interval = np.where(interval > 0, interval, np.inf)
        self._is_valid = is_valid & (length >= 0) & ((lag + length) / self._interval < MAX_PENDING)
        delays = pt.stack([pt.zeros_like(lag), lag, lag + length], axis=1)
        self._delays = pt.switch(self._is_valid[:, None], delays, 0.0)
        self._pending = pt.floor(self._delays / self._interval[:, None])
        running, each = self._pending[:, _STOP] - self._pending[:, _START], 1.0 - is_endless
        self._turned_on = pt.stack([running + is_endless, each, -each], axis=1)

    def _column(self, values: np.ndarray) -> np.ndarray:
        return np.append(values[self.rows], 0)

    def _parameter(self, name: str, is_used: np.ndarray, default: Any) -> TensorVariable:
        records, given = self.records, self._modelled[name]
        if name in ("rate", "duration"):
            self._require_agreement(name, is_used)
        values = pt.constant(default + np.zeros(len(self.rows) + 1), dtype="float64")
        for compartment, varying in given.items():
            if (applies := is_used & (records.compartment == compartment)).any():
                own = varying.at(records, np.append(self.rows, 0)).astype("float64")
                values = pt.switch(self._column(applies) > 0, own, values)
        if given and is_fixed(values):
            known = np.asarray(current_value(values))
            is_valid = (known > 0 if name in ("rate", "duration") else known >= 0) & (
                known < np.inf
            )
            if not is_valid.all():
                raise ValueError(
                    f"`{name}` is {known[is_valid.argmin()]} for the dose in "
                    f"{records.cells.row(self.rows[is_valid.argmin()])} of `table`, but must be "
                    "finite and not negative. A rate or a duration cannot be 0 either."
                )
        return values

    def _require_agreement(self, name: str, is_asked: np.ndarray) -> None:
        """The table must ask for a modelled rate or duration where it is given, and only there."""
        records, given = self.records, [*self._modelled[name]]
        is_lacking = is_asked & ~np.isin(records.compartment, given)
        number = records.compartment[is_lacking.argmax()] + 1
        problem = f"That asks for a modelled {name}. Pass {name}={{{number}: value}}."
        records.cells.refuse(is_lacking, "rate", problem)
        dosed = np.intersect1d(given, records.compartment[records.is_dose])
        if (unused := np.setdiff1d(dosed, records.compartment[is_asked])).size:
            code = MODELLED_RATE if name == "rate" else MODELLED_DURATION
            raise ValueError(
                f"`{name}` is given for compartment {unused[0] + 1}, but applies only to doses "
                f"whose column `rate` is {code}, and that compartment has none. Set that column, "
                f"or leave the compartment out of `{name}`."
            )

    # The lists of jumps.

    def of_occasions(self, horizon: np.ndarray) -> list[Edges]:
        """All but those at the steady states' own rows, as far as each occasion's `horizon`."""
        records = self.records
        rows = self.rows[~records.is_endless[self.rows]]
        remaining = horizon[records.occasion[rows]] - records.time[rows]
        interval = np.where(records.interval[rows] > 0, records.interval[rows], np.inf)
        n_within = np.floor(remaining / interval + _ROUNDING) + 1
        n_given = np.minimum(records.additional[rows] + 1, n_within)
        if n_given.sum() > _MAX_JUMPS:
            problem = f"That makes more than {_MAX_JUMPS:,} doses. Check `ii`, or use an infusion."
            records.cells.refuse(np.arange(len(records)) == rows[n_given.argmax()], "addl", problem)

        parts = []
        for kind, has_edge in ((_START, True), (_STOP, records.rate[rows] != 0)):
            row, k = _repeated(rows, n_given * has_edge)
            parts.append(self._repeats(row, k, kind=kind, is_additional=k > 0))
            n_pending = np.minimum(self._most_pending[self._entry[rows], kind], n_within)
            row, k = _repeated(rows, n_pending * has_edge)
            parts.append(self._repeats(row, k, kind=kind, is_wrapped=True, needs=k + 1))
        return parts

    def _repeats(self, row: np.ndarray, k: np.ndarray, **others: Any) -> Edges:
        records = self.records
        time = records.time[row] + k * records.interval[row]
        return Edges.of(records.occasion[row], time, row, **others)

    @cached_property
    def _most_pending(self) -> np.ndarray:
        """For each dose and edge, whatever the parameters may be."""
        records, is_periodic = self.records, np.isfinite(self._interval)
        if not is_periodic.any():
            return np.zeros((len(is_periodic), 3))
        if is_fixed(self._pending):
            return np.asarray(current_value(self._pending))
        has_lag = np.isin(self._column(records.compartment), [*self._modelled["lag"]])
        return MAX_PENDING * np.stack([0 * has_lag, is_periodic * has_lag, is_periodic], axis=1)

    def at_steady_rows(self, rows: np.ndarray) -> Edges:
        """Where earlier infusions run on. An endless one does not."""
        records = self.records
        running = np.where(records.is_endless[rows], -1, rows)
        return Edges.of(records.occasion[rows], records.time[rows], running, rank=rows)

    def of_cycles(self, rows: np.ndarray) -> Edges:
        """One interval of each of these steady states. Each gets as many jumps."""
        owners, times = np.arange(len(rows)), self.records.time[rows]
        if not len(self.infused):
            return Edges.of(owners, times, rows, kind=_START, is_wrapped=True)
        kinds = np.tile([_RUNNING, _START, _STOP], len(rows))
        owners, times, rows = (np.repeat(x, 3) for x in (owners, times, rows))
        edges = Edges.of(owners, times, rows, kind=kinds, is_wrapped=True)
        return Edges.joined(edges, Edges.of(np.unique(owners), np.inf))[0]

    def size(self, rows: np.ndarray, intervals: np.ndarray) -> TensorVariable:
        """How much these rows' doses give in an interval."""
        entry = self._entry[rows]
        return (
            abs(self.amount[entry]) + self.rate[entry] * intervals * self.records.is_endless[rows]
        )

    # From a list to tensors.

    def dosing(self, edges: Edges, is_ranked: bool) -> Dosing:
        entry, n = self._entry[edges.row], len(edges.row)
        edge = 3 * entry + edges.kind
        compartment = self._column(self.records.compartment)[entry]
        is_infusion = self._column(self.records.rate)[entry] != 0

        is_bolus = (edges.kind == _START) & ~is_infusion
        increments = _in_columns(self.amount[entry], is_bolus, compartment, self.n_states)
        delay = self._delays.ravel()[edge]
        ranks = None
        if is_ranked:  # with no lag, an additional dose comes after every row at its time
            goes_last = edges.is_additional & pt.eq(delay, 0)
            ranks = pt.switch(goes_last, len(self.records) + 1.0, edges.rank.astype(float))
        times = edges.time + delay
        if edges.is_wrapped.any():
            pending = self._pending.ravel()[edge]
            interval = self._column(self.records.interval)[entry]
            phase = delay - pending * (interval * edges.is_wrapped)
            phase -= disconnected_grad(pt.minimum(phase, 0))  # which only rounding can cause
            times = pt.switch(pending < edges.needs, np.inf, edges.time + phase)
        times = pt.switch(self._is_valid[entry], times, np.nan)  # which fails the solve
        jumps = Jumps(times, increments, pt.constant(edges.owner, dtype="float64"), ranks)
        if not (m := len(self.infused)):
            return Dosing(jumps, None)

        column, count = np.searchsorted(self.infused, compartment), self._turned_on.ravel()[edge]
        changes = [
            _in_columns(x, is_infusion, column, m) for x in (count * self.rate[entry], count)
        ]
        changes = pt.specify_shape(pt.concatenate(changes, axis=1), (n, 2 * m))
        totals = RunningTotal()(queue_of(jumps), changes)
        # Once all infusions have ended, no rounding error may trickle on.
        return Dosing(jumps, pt.switch(pt.eq(totals[:, m:], 0), 0.0, totals[:, :m]))


def _repeated(rows: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each row so many times, and which of its repeats each is."""
    counts = counts.astype(int)
    repeats = np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
    return np.repeat(rows, counts), repeats


def _in_columns(
    values: TensorVariable, is_used: np.ndarray, column: np.ndarray, n_columns: int
) -> TensorVariable:
    """A matrix of zeros, but for at most one value in each row."""
    is_there = is_used[:, None] & (column[:, None] == np.arange(n_columns))
    return pt.switch(is_there, values[:, None], 0.0)
