"""An event table as a batch, whose subjects are the table's occasions."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable

from pymc_probnum.inputs import current_value
from pymc_probnum.ode.definition import Definition, require_finite_start, require_method
from pymc_probnum.ode.methods import Method
from pymc_probnum.ode.program import parameter_name
from pymc_probnum.ode.queue import queue_of
from pymc_probnum.ode.schedule import Schedule, as_subjects
from pymc_probnum.ode.status import STATUS, STEPS, Status
from pymc_probnum.ode.tracing import in_float64

from .arguments import (
    Varying,
    as_compartment,
    as_initial_state,
    by_compartment,
    initial_states,
    shape_today,
    varying,
)
from .doses import Doses, Dosing, Edges
from .equation import TableEquation, as_covariates, changes_between, trace_table
from .periodic import MAX_PERIODIC_STATES, periodic_method, periodic_states
from .records import ADDS, REPLACES, Records
from .running_total import RunningTotal


@dataclass(frozen=True, eq=False)
class EventTable:
    """All that does not depend on the method.

    Attributes:
        changes: The rows at which the covariates change.
        source: For each row, the one whose covariates hold from there on.
        unsteady: The positions of the entries that take no part in steady states.
    """

    records: Records
    doses: Doses
    equation: TableEquation
    y0: Varying
    changes: np.ndarray
    source: np.ndarray
    unsteady: tuple[int, ...]

    @cached_property
    def steady_rows(self) -> np.ndarray:
        return np.flatnonzero(self.records.steady)

    def batch(
        self,
        method: Method,
        equation: TableEquation,
        schedule: Schedule,
        y0: TensorVariable,
        dosing: Dosing,
        starts: np.ndarray,
        held: TensorVariable | None = None,
    ) -> Definition:
        """Its subjects begin at the rows `starts`. Until each jump, the row `held` applies."""
        graph = equation.graph
        parameters: list[TensorVariable] = []
        per_subject, per_jump = {"y0", "t0"}, set()
        for x in equation.parameters:
            name = parameter_name(len(parameters))
            if x.axis == "row" and held is not None:
                parameters.append(x.values[held])
                per_jump.add(name)
            else:
                parameters.append(x.at(self.records, starts))
                per_subject |= {name} if x.axis else set()
        if dosing.rates is not None:
            graph = equation.infused(self.doses.infused)
            per_jump.add(parameter_name(len(parameters)))
            parameters.append(dosing.rates)
        return Definition(
            method=method,
            equation=graph,
            parameters=parameters,
            y0=y0,
            state_shape=y0.type.shape[1:],
            per_subject=frozenset(per_subject),
            per_jump=frozenset(per_jump),
            schedule=schedule,
            jumps=dosing.jumps,
            accumulators=(),
        )

    def initial(self, rows: np.ndarray) -> TensorVariable:
        return pt.specify_shape(self.y0.at(self.records, rows), (len(rows), self.doses.n_states))

    def steady_states(self, method: Method) -> tuple[TensorVariable, TensorVariable]:
        """The state that each row with `ss` stands for, before its own dose, and the report."""
        records, rows = self.records, self.steady_rows
        # A constant infusion has any period. That of the rows will suit the model's pace.
        gaps = records.time - records.time[records.previous]
        usual = np.median(gaps[gaps > 0]) if gaps.any() else 1.0
        intervals = np.where(records.is_endless[rows], usual, records.interval[rows])
        starts = records.time[rows]
        cycles = self.batch(
            periodic_method(method),
            self.equation.with_clock_stopped(records),
            _schedule(starts, starts + intervals, np.arange(len(rows))),
            self.initial(rows),
            self.doses.dosing(self.doses.of_cycles(rows), is_ranked=False),
            rows,
        )
        return periodic_states(cycles, self.doses.size(rows, intervals), self.unsteady)

    @in_float64
    def occasions(
        self, method: Method, schedule: Schedule, horizon: np.ndarray
    ) -> tuple[Definition, TensorVariable | None]:
        """The batch that reaches each occasion's `horizon`, and the steady states' report."""
        records, rows, changes = self.records, self.steady_rows, self.changes
        is_added = records.steady[rows] == ADDS
        is_jump = is_added | (records.rate[rows] != 0)
        edges, places = Edges.joined(
            self.doses.at_steady_rows(rows[is_jump]),
            Edges.of(records.occasion[changes], records.time[changes], rank=changes),
            Edges.of(np.arange(len(records.first)), np.inf),
            *self.doses.of_occasions(horizon),
        )
        at_rows, at_changes, _ = np.split(places, np.cumsum([is_jump.sum(), len(changes)]))
        dosing, y0 = self.doses.dosing(edges, is_ranked=True), self.initial(records.first)
        report = None
        if len(rows):
            states, report = self.steady_states(method)
            if (replaces := np.flatnonzero(records.steady[rows] == REPLACES)).size:
                y0 = y0[records.occasion[rows[replaces]]].set(states[replaces])
            if is_added.any():
                is_steady = ~np.isin(np.arange(self.doses.n_states), self.unsteady)
                added = states[np.flatnonzero(is_added)] * is_steady
                increments = dosing.jumps.increments[at_rows[is_added[is_jump]]].set(added)
                dosing = dosing._replace(jumps=replace(dosing.jumps, increments=increments))
        held = self._held(edges, dosing, at_changes) if len(changes) else None
        batch = self.batch(method, self.equation, schedule, y0, dosing, records.first, held)
        return batch, report

    def _held(self, edges: Edges, dosing: Dosing, at_changes: np.ndarray) -> TensorVariable:
        """For each jump, the row whose covariates hold until then."""
        records, order = self.records, np.argsort(at_changes)
        occasions, sources = records.occasion[self.changes[order]], self.source[self.changes[order]]
        is_first = np.diff(occasions, prepend=-1) > 0
        steps = np.zeros((len(edges.owner), 1))
        earlier = np.where(is_first, records.first[occasions], np.roll(sources, 1))
        steps[at_changes[order], 0] = sources - earlier
        totals = RunningTotal()(queue_of(dosing.jumps), steps)[:, 0]
        return records.first[edges.owner] + totals.astype("int64")

    def by_subject(self, report: TensorVariable, steady: TensorVariable | None) -> TensorVariable:
        """Each subject's first failure, or else its last report, with all its occasions' steps."""
        records = self.records
        # Each occasion comes after its steady states, whose failure would cause its own.
        rows = records.last if steady is None else np.append(self.steady_rows, records.last)
        report = report if steady is None else pt.concatenate([steady, report])
        order = np.lexsort((rows, records.subject[rows]))
        counts = np.bincount(records.subject[rows])[:, None]
        column = np.arange(counts.max())
        own = order[np.cumsum(counts)[:, None] - counts + np.minimum(column, counts - 1)]
        is_final = (report[own, STATUS] > 0) | (column == counts - 1)
        chosen = report[pt.constant(own)[np.arange(len(own)), is_final.argmax(axis=1)]]
        chosen = chosen[:, STEPS].set((report[own, STEPS] * (column < counts)).sum(axis=1))
        # The table's own times have been checked, so a bad one comes from a dose's parameters.
        status = chosen[:, STATUS]
        return status.set(pt.switch(pt.eq(status, Status.BAD_TIME), int(Status.BAD_DOSE), status))


@dataclass(frozen=True, eq=False, kw_only=True)
class TableDefinition(Definition):
    """Its jumps and initial states depend on the method, so they are made when it is solved."""

    table: EventTable

    def integrate(self, rows: Schedule | None = None, *args: Any, **options: Any) -> list[Any]:
        records = self.table.records
        horizon = records.time[records.last]
        if rows is not None and (asked := rows.forecast) is not None:
            np.maximum.at(horizon, asked.subjects.data.astype(int), asked.times.data)
        batch, steady_report = self.table.occasions(self.method, self.schedule, horizon)
        y0 = batch.y0.reshape((len(horizon), *self.state_shape))
        batch = replace(batch, y0=y0, state_shape=self.state_shape)
        values, report = batch.integrate(rows, *args, **options)
        return [values, self.table.by_subject(report, steady_report)]

    def rows_at(self, times: TensorVariable, subject: Any) -> Schedule:
        records = self.table.records
        subjects = current_value(as_subjects(subject, "subject", times, len(records.ids)))
        if (known := current_value(times)) is None or subjects is None or np.isinf(known).any():
            raise ValueError("For an event table, `times` must be finite numbers.")
        occasions = records.occasions_at(known, subjects.astype(int))
        ranks = np.full(len(known), len(records))
        return _schedule(records.time[records.first], known, occasions, ranks)


def _schedule(
    starts: np.ndarray, times: np.ndarray, owners: np.ndarray, ranks: np.ndarray | None = None
) -> Schedule:
    t0, times, owners = (pt.constant(x, dtype="float64") for x in (starts, times, owners))
    ranks = None if ranks is None else pt.constant(ranks, dtype="float64")
    return Schedule(t0, times, owners, pt.as_tensor(len(starts)), ranks=ranks)


@in_float64
def define_table(
    rhs: Callable,
    table: Any,
    y0: Any,
    arguments: Sequence[Sequence[Any]],
    modelled: Mapping[str, Any],
    carry: str,
    unsteady: Any,
    method: Method,
    events: Any,
) -> TableDefinition:
    """From what `ODE.from_table` takes. `arguments` are its `args`, `shared` and `covariates`."""
    args, shared, covariates = arguments
    if carry not in ("forward", "backward"):
        raise ValueError(f"`carry` is {carry!r}, but must be 'forward' or 'backward'.")
    shape = _state_shape(y0)
    require_method(method, n := math.prod(shape))
    records = Records(table, n, [x for x in covariates if isinstance(x, str)])
    if n > MAX_PERIODIC_STATES:
        problem = f"A steady state can have {MAX_PERIODIC_STATES} entries, not {n}. Use `addl`."
        records.cells.refuse(records.steady > 0, "ss", problem)
    doses = Doses(records, n, {k: by_compartment(x, k, records, n) for k, x in modelled.items()})

    own = [varying(x, f"args[{i}]", records) for i, x in enumerate(args)]
    covariates = as_covariates(covariates, records, is_backward := carry == "backward")
    equation = trace_table(rhs, events, shape, [*own, *shared, *covariates], records)
    everyone = np.arange(len(records))
    neighbours = records.following if is_backward else records.previous
    events_table = EventTable(
        records,
        doses,
        equation,
        initial_states(y0, records),
        changes=np.flatnonzero(changes_between(covariates, neighbours)),
        source=records.following if is_backward else everyone,
        unsteady=tuple(as_compartment(x, "unsteady", n) for x in np.ravel(unsteady).tolist()),
    )
    schedule = _schedule(records.time[records.first], records.time, records.occasion, everyone)
    schedule.check(method.control)
    doses.of_occasions(records.time[records.last])  # too many are refused now
    return TableDefinition(
        method=method,
        equation=equation.graph,
        parameters=[],
        y0=events_table.initial(records.first),
        state_shape=shape,
        per_subject=frozenset({"y0", "t0"}),
        schedule=schedule,
        jumps=None,
        accumulators=(),
        table=events_table,
    )


def _state_shape(y0: Any) -> tuple[int, ...]:
    state = as_initial_state(y0)
    require_finite_start(state)
    if None in (shape := shape_today(state)[-1:]):
        raise ValueError(
            "The number of compartments in `y0` is unknown, but must be fixed when the model is "
            "built. Declare it, as in pt.specify_shape(y0, (2,))."
        )
    return shape
