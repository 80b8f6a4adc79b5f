"""What the rows of an event table mean, checked."""

import warnings
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from .cells import Cells

_DOSE, _RESET, _RESET_AND_DOSE = 1, 3, 4  # values of `evid`
MODELLED_RATE, MODELLED_DURATION = -1, -2  # of `rate`
REPLACES, ADDS = 1, 2  # of `ss`


class Records:
    """An *occasion* is a run of one subject's rows that owes nothing to those before it. A reset
    begins one, and so does a steady state that replaces the state. Each is solved by itself.

    Attributes:
        ids: Each subject's label, in order of first appearance.
        subject, occasion: Each row's, numbered from 0. A subject's occasions are consecutive.
        previous, following: The neighbouring rows in the occasion; at its ends, the row itself.
        first, last: Each occasion's rows at its ends.
        is_dose, amount, compartment, rate, interval, additional, steady: The columns about doses,
            with 0 in other rows. Compartments are numbered from 0.
        is_endless: Whether the row ends an endless infusion.
    """

    def __init__(self, table: Any, n_states: int, covariates: Sequence[str] = ()) -> None:
        self.cells = cells = Cells(table)
        self.time = cells.numbers("time")
        cells.refuse(np.isnan(self.time), "time", "Every row needs a time; drop any empty rows.")
        self._read_subjects()
        event = self._read_events()
        self.is_dose = np.isin(event, (_DOSE, _RESET_AND_DOSE))
        self._read_doses(n_states)
        self._read_occasions(np.isin(event, (_RESET, _RESET_AND_DOSE)))
        self._notice_other_conventions([name.lower() for name in covariates])

    def __len__(self) -> int:
        return len(self.time)

    def _read_subjects(self) -> None:
        cells = self.cells
        if "id" not in cells:
            self.subject, self.ids = np.zeros(len(self), int), pd.Index([0])
            return
        self.subject = pd.factorize(cells.labels("id"))[0]
        cells.refuse(self.subject < 0, "id", "Every row needs its subject's id.")
        self.ids = pd.Index(cells.column("id").iloc[self.first_of_subject])

    @cached_property
    def first_of_subject(self) -> np.ndarray:
        return np.unique(self.subject, return_index=True)[1]

    def _read_events(self) -> np.ndarray:
        """Each row's `evid`. Where that is missing, an amount or a steady state makes a dose."""
        cells = self.cells
        event, amount, steady = map(cells.optional, ("evid", "amt", "ss"))
        cells.refuse(amount < 0, "amt", "An amount cannot be negative.")
        event = np.where(np.isnan(event), (amount > 0) | (steady > 0), event)
        cells.refuse(
            ~np.isin(event, range(5)),
            "evid",
            "Use 0 (observation), 1 (dose), 2 (other), 3 (reset) or 4 (reset and dose).",
        )
        is_other = ~np.isin(event, (_DOSE, _RESET_AND_DOSE))
        for name, values in (("amt", amount), ("ss", steady)):
            problem = "But its `evid` says that it is no dose. Set that to 1, or this to 0."
            cells.refuse(is_other & (values > 0), name, problem)
        return event

    def _read_doses(self, n_states: int) -> None:
        cells, doses = self.cells, self.is_dose
        self.amount, compartment, self.rate, self.interval, additional, steady = (
            np.nan_to_num(cells.optional(name, doses))
            for name in ("amt", "cmt", "rate", "ii", "addl", "ss")
        )
        cells.refuse(
            ~np.isin(steady, (0, REPLACES, ADDS)),
            "ss",
            "Use 0, 1 (a steady state that replaces the state) or 2 (one that is added to it).",
        )
        self.steady = steady.astype(int)
        self.is_endless = (steady > 0) & (self.amount == 0) & (self.interval == 0)
        is_blank = doses & np.isnan(cells.optional("amt")) & ~self.is_endless
        cells.refuse(is_blank, "amt", "A dose needs an amount. For a placebo, write 0.")

        cells.refuse(
            ~np.isin(compartment, range(n_states + 1)),
            "cmt",
            f"The state has {n_states} compartments, which are numbered from 1.",
        )
        self.compartment = np.maximum(compartment.astype(int) - 1, 0)
        if "cmt" in cells:  # in other rows it may be a name, since nothing reads it
            problem = "Turning a compartment off is not supported. Take differences of its rows."
            cells.refuse(cells.lenient("cmt") < 0, "cmt", problem)

        cells.refuse(
            (self.rate < 0) & ~np.isin(self.rate, (MODELLED_RATE, MODELLED_DURATION)),
            "rate",
            "Use 0 (a bolus), a positive rate, -1 (a modelled rate) or -2 (a modelled duration).",
        )
        problem = "An endless infusion has no duration. Give it a rate, or -1."
        cells.refuse(self.is_endless & (self.rate == MODELLED_DURATION), "rate", problem)
        cells.refuse(
            (steady > 0) & (self.amount == 0) & (self.rate > 0) & (self.interval > 0),
            "ii",
            "An endless infusion needs an interval of 0, and repeated ones need an amount.",
        )

        is_count = (additional >= 0) & (additional == np.floor(additional))
        cells.refuse(~is_count, "addl", "The number of further doses is a whole number from 0.")
        self.additional = additional
        cells.refuse(self.interval < 0, "ii", "An interval cannot be negative.")
        repeats = (additional > 0) | ((steady > 0) & ~self.is_endless)
        problem = "A dose with `addl` or `ss` needs a positive interval."
        cells.refuse(repeats & (self.interval == 0), "ii", problem)

    def _read_occasions(self, resets: np.ndarray) -> None:
        order = np.argsort(self.subject, kind="stable")
        is_new = np.diff(self.subject[order], prepend=-1) > 0
        goes_back = np.zeros(len(self), bool)
        goes_back[order] = (np.diff(self.time[order], prepend=-np.inf) < 0) & ~is_new
        self.cells.refuse(
            goes_back & ~resets,
            "time",
            "That is earlier than its subject's row before, which only a reset (`evid` 3 or 4) "
            "may be. Check that the column `id` tells the subjects apart, or sort the table with "
            "sort_values(..., kind='stable').",
        )
        begins = is_new | (resets | (self.steady == REPLACES))[order]
        ends = np.append(begins[1:], True)
        self.first, self.last = order[begins], order[ends]
        self.occasion, self.previous, self.following = (np.empty_like(order) for _ in range(3))
        self.occasion[order] = np.cumsum(begins) - 1
        self.previous[order] = np.where(begins, order, np.roll(order, 1))
        self.following[order] = np.where(ends, order, np.roll(order, -1))

    def _notice_other_conventions(self, covariates: Sequence[str]) -> None:
        """Unknown columns are ignored, but to ignore these would most likely give wrong doses."""
        cells = self.cells
        lost: dict[str, str] = {}
        if "id" not in cells:
            lost |= dict.fromkeys(("subject", "subj", "usubjid"), "Subjects are read from `id`.")
        if "amt" not in cells:
            lost |= dict.fromkeys(("dose", "amount"), "Doses are read from `amt`.")
        if not (self.rate == MODELLED_DURATION).any():
            advice = "A dose whose `rate` is 0 is a bolus. Make that -2, and pass `duration`."
            for name in ("dur", "tinf"):
                if (
                    name in cells
                    and (cells.lenient(name)[self.is_dose & (self.rate == 0)] > 0).any()
                ):
                    lost[name] = advice
        if "c" in cells and cells.labels("c").isin(("C", "c")).any():
            lost["c"] = "Drop the rows that it marks as comments."
        for name, advice in lost.items():
            if name in cells and name not in covariates:
                message = f"The column {cells.column(name).name!r} of `table` is ignored. {advice}"
                warnings.warn(message, stacklevel=7)

    def carried(self, name: str, is_backward: bool) -> np.ndarray:
        """A covariate's column, with its gaps filled from the subject's other rows."""
        values = pd.Series(self.cells.numbers(name))
        for fill in ("bfill", "ffill") if is_backward else ("ffill", "bfill"):
            values = getattr(values.groupby(self.subject), fill)()
        problem = "No row of that subject has a value. Fill one in."
        self.cells.refuse(values.isna().to_numpy(), name, problem)
        return values.to_numpy()

    def occasions_at(self, times: np.ndarray, subjects: np.ndarray) -> np.ndarray:
        """The occasion in which each of these times lies."""
        owners, starts = self.subject[self.first], self.time[self.first]
        overlaps = (owners[1:] == owners[:-1]) & (starts[1:] < self.time[self.last[:-1]])
        if (unclear := np.intersect1d(owners[1:][overlaps], subjects)).size:
            raise ValueError(
                f"Time starts again for subject {unclear[0]}, so a time does not say which of its "
                "occasions is meant. Add rows to the table instead, with missing data."
            )
        # Complex numbers sort by their real part, and then by their imaginary one.
        found = np.searchsorted(owners + 1j * starts, subjects + 1j * times, side="right") - 1
        return np.maximum(found, np.searchsorted(owners, subjects))
