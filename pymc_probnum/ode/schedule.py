"""When things happen: the outputs and jumps of each subject, checked when the model is built."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph import Constant
from pytensor.tensor import TensorVariable

from pymc_probnum.inputs import (
    as_tensor,
    current_shape,
    current_value,
    frozen,
    is_fixed,
    is_symbolic,
    random_variables,
    with_whole_data,
)
from pymc_probnum.ode.methods.controls import TIME_RESOLUTION, StepControl

from .checks import checked

NO_SUBJECT = -1.0  # the loop never reaches such an entry
_SHORTEST_SPAN = 1e-300  # for data that all lie at t0
_NUMBERING = "Number the subjects from 0, as pandas.factorize does."


def as_vector(value: Any, name: str) -> TensorVariable:
    tensor = as_tensor(value, name)
    if tensor.ndim > 1 and tensor.type.shape.count(1) < tensor.ndim - 1:
        raise ValueError(f"`{name}` has shape {tensor.type.shape}, but must be a vector.")
    if isinstance(tensor, Constant):
        return pt.constant(tensor.data.ravel())
    return tensor if tensor.ndim == 1 else tensor.ravel()


def as_subjects(
    value: Any, name: str, times: TensorVariable, n_subjects: int | None
) -> TensorVariable:
    """The subject of each time, as float64."""
    if not is_symbolic(value) and any(isinstance(x, str) for x in np.asarray(value, object).flat):
        raise TypeError(f"`{name}` holds labels, but indices are needed. {_NUMBERING}")
    subjects = as_vector(value, name)
    if (known := current_value(subjects)) is not None:
        is_valid = (known == np.floor(known)) & (known >= 0) & (known < (n_subjects or np.inf))
        if not is_valid.all():
            raise ValueError(
                f"`{name}` holds {known[~is_valid][0]:g}, but `y0` has {n_subjects} subjects. "
                + _NUMBERING
            )
        if current_shape(times) not in (None, known.shape):
            raise ValueError(
                f"`{name}` has {len(known)} entries, but there are {current_shape(times)} times."
            )
    return subjects


def with_subjects_checked(
    y0: TensorVariable, subjects: TensorVariable, name: str
) -> TensorVariable:
    """`y0`, which raises if new data name a subject that it lacks."""
    subjects, n_subjects = with_whole_data(subjects), y0.type.shape[0]
    # A sampler may propose any value for a random subject, and leaves its prior to reject that.
    if (is_fixed(subjects) and n_subjects is not None) or random_variables(subjects):
        return y0
    is_index = (pt.eq(subjects, pt.floor(subjects)) & (subjects >= 0)).all()
    last = pt.concatenate([subjects, [-1.0]]).max()
    message = f"`{name}` now holds a subject that `y0` lacks. {_NUMBERING}"
    return checked(y0, is_index & (last < (n_subjects or y0.shape[0])), message)


def as_accumulators(value: Any, n_states: int) -> tuple[int, ...]:
    """Positions in the flat state, from 0."""
    given = np.atleast_1d(np.asarray(value if not is_symbolic(value) else None))
    if given.size and (given.ndim > 1 or given.dtype.kind not in "iu"):
        raise TypeError(
            f"`accumulators` is {value!r}, but must list positions in the state, as in "
            "accumulators=[2]. For a state with several axes, count along y0.ravel()."
        )
    if ((given < -n_states) | (given >= n_states)).any():
        raise ValueError(
            f"`accumulators` is {value!r}, but the state's entries run from 0 to {n_states - 1}."
        )
    return tuple(np.unique(given.astype(int) % n_states).tolist())


@dataclass(frozen=True)
class Jumps:
    """Additions to the flat state. A breakpoint is a jump of zero."""

    times: TensorVariable
    increments: TensorVariable
    subjects: TensorVariable
    ranks: TensorVariable | None = None


def _as_increments(value: Any, times: TensorVariable, shape: tuple[int, ...]) -> TensorVariable:
    increments, n = as_tensor(value, "jumps"), math.prod(shape)
    given, n_jumps = current_shape(increments), (current_shape(times) or (None,))[0]
    if (
        given is None
        or given in ((n_jumps, *shape), (n_jumps, n))
        or (n == 1 and given == (n_jumps,))
    ):
        return increments.reshape((-1, n))
    if n_jumps is None and given[1:] == shape:
        return increments.reshape((-1, n))
    if (given == shape and (n == 1 or n_jumps != shape[0])) or (n == 1 and given == ()):
        return pt.broadcast_to(increments.reshape((1, n)), (times.shape[0], n))
    raise ValueError(
        f"The increments in `jumps` have shape {given}, but {(n_jumps, *shape)} is needed: a whole "
        "state for each time, with zeros for the states that do not jump."
    )


def _for_everyone(times: TensorVariable, increments: TensorVariable, n_subjects: Any) -> Jumps:
    """`times` is shared, or has a row for each subject."""
    table = pt.broadcast_to(times, (n_subjects, times.shape[-1]))
    subjects = pt.broadcast_to(pt.arange(n_subjects, dtype="float64")[:, None], table.shape)
    return Jumps(table.ravel(), pt.tile(increments, (n_subjects, 1)), subjects.ravel())


def gather_jumps(
    jumps: Any, breakpoints: Any, y0: TensorVariable, shape: tuple[int, ...]
) -> tuple[Jumps | None, Jumps | None]:
    """The user's jumps alone, and the same with the breakpoints."""
    is_batch, n = y0.ndim > len(shape), math.prod(shape)
    parts = []

    def add(times: TensorVariable, increments: TensorVariable) -> None:
        alone = Jumps(times, increments, pt.zeros_like(times))
        parts.append(_for_everyone(times, increments, y0.shape[0]) if is_batch else alone)

    if jumps is not None:
        if not isinstance(jumps, tuple | list) or len(jumps) not in (2, 2 + is_batch):
            form = "(times, increments, subject)" if is_batch else "(times, increments)"
            raise TypeError(f"`jumps` must be a tuple {form}.")
        times = as_vector(jumps[0], "jumps")
        increments = _as_increments(jumps[1], times, shape)
        if len(jumps) == 3:
            n_subjects = (current_shape(y0) or (None,))[0]
            parts.append(
                Jumps(times, increments, as_subjects(jumps[2], "jumps", times, n_subjects))
            )
        else:
            add(times, increments)
    doses = parts[0] if parts else None
    stops = as_tensor(breakpoints, "breakpoints")
    if stops.type.shape != (0,):
        stops = stops if is_batch and stops.ndim == 2 else as_vector(stops, "breakpoints")
        if (known := current_value(stops)) is not None and np.isnan(known).any():
            raise ValueError("`breakpoints` holds NaN. Drop it, or pad with np.inf instead.")
        add(stops, pt.zeros((stops.shape[-1], n), dtype="float64"))
    if len(parts) < 2:
        return doses, parts[0] if parts else None
    columns = zip(*((part.times, part.increments, part.subjects) for part in parts), strict=True)
    return doses, Jumps(*map(pt.concatenate, columns))


@dataclass(frozen=True)
class Schedule:
    """The start and the output times.

    Attributes:
        n_subjects: None unless this is a batch.
        forecast: If the outputs are a fit's data and then further times, those further times.
        ranks: If the jumps have them too, these order the outputs and jumps at one time.
    """

    t0: TensorVariable
    times: TensorVariable
    subjects: TensorVariable
    n_subjects: TensorVariable | None
    forecast: "Schedule | None" = None
    ranks: TensorVariable | None = None

    @cached_property
    def today(self) -> tuple[np.ndarray, np.ndarray] | None:
        """Each row's start and time, with today's data; None if they have no value yet."""
        return self._starts_and(self.times, self.subjects)

    def _starts_and(self, times: TensorVariable, subjects: TensorVariable) -> Any:
        t0, known = current_value(self.t0), current_value(with_whole_data(times))
        if t0 is not None and t0.ndim:
            owners = current_value(with_whole_data(subjects))
            t0 = None if owners is None else t0[owners.astype(int)]
        return None if t0 is None or known is None else (np.broadcast_to(t0, known.shape), known)

    @property
    def is_fixed(self) -> bool:
        return is_fixed(self.t0) and is_fixed(self.times)

    def check(self, control: StepControl, doses: Jumps | None = None) -> None:
        if doses is not None:
            _require_ordered(self._starts_and(doses.times, doses.subjects), "jumps")
        _require_ordered(self.today, "times")
        if self.today is not None and self.today[1].size:
            control.require_times(*self.today)

    def restarts_for(self, rows: "Schedule") -> "Schedule":
        """When accumulators restart, in a solve that reads `rows`.

        That is at each of these times, whether or not it has data or is in today's minibatch. A
        forecast must not change what the data mean, so its times count only past the last of them.
        """
        own = replace(
            self, times=with_whole_data(self.times), subjects=with_whole_data(self.subjects)
        )
        if (asked := rows.forecast) is None:
            return own
        last = own.t0 + own.span(pt.constant(True))
        is_later = asked.times > asked.by_row(last)
        subjects = pt.switch(is_later, asked.subjects, NO_SUBJECT)
        return own.joined(replace(asked, subjects=subjects))

    def joined(self, other: "Schedule") -> "Schedule":
        times, subjects = [self.times, other.times], [self.subjects, other.subjects]
        ranks = None if self.ranks is None else pt.concatenate([self.ranks, other.ranks])
        return replace(
            self, times=pt.concatenate(times), subjects=pt.concatenate(subjects), ranks=ranks
        )

    def by_row(self, values: TensorVariable) -> TensorVariable:
        """For each row, its subject's value. One number serves them all."""
        return values[self._owners(values.shape[0])] if values.ndim else values

    def _owners(self, n_subjects: TensorVariable) -> TensorVariable:
        """Numba checks no index, and may read these before the solve has checked new data."""
        return pt.clip(self.subjects.astype("int64"), int(NO_SUBJECT), n_subjects - 1)

    @cached_property
    def whole_span(self) -> TensorVariable:
        return frozen(self.span(pt.constant(True)))

    def span(self, has_data: TensorVariable) -> TensorVariable:
        """From each subject's start to its last row with data."""
        elapsed = pt.switch(has_data, self.times - self.by_row(self.t0), 0.0)
        if self.n_subjects is None:
            span = pt.max(pt.concatenate([elapsed, [0.0]]))
        else:
            # The last write wins, so write in order of time.
            order, owners = pt.argsort(elapsed), self._owners(self.n_subjects)
            span = pt.zeros((self.n_subjects,), "float64")[owners[order]].set(elapsed[order])
        return pt.maximum(span, _SHORTEST_SPAN)


def _require_ordered(known: tuple[np.ndarray, np.ndarray] | None, name: str) -> None:
    if known is None:
        return
    starts, times = known
    if not np.isfinite(starts).all():
        raise ValueError("`t0` must be finite.")
    if not np.isfinite(times).all():
        position = np.flatnonzero(~np.isfinite(times))[0]
        raise ValueError(
            f"`{name}` holds the time {times[position]} at position {position}, but every time "
            "must be finite, or np.inf for a steady state among the outputs. Drop that row."
        )
    if (is_early := times < starts - TIME_RESOLUTION * abs(starts)).any():
        raise ValueError(
            f"`{name}` holds the time {times[is_early].min()}, before t0 = {starts[is_early][0]}. "
            "Pass the time at which `y0` holds as `t0`."
        )
