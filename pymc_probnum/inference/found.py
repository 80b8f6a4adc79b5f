"""What `find_start` found, in numbers and in words."""

import textwrap
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from pymc_probnum.model_graph.coordinates import Coordinates

from .climb import ROUGH, Peak

_SHOWN_MODES, _SHOWN_ENTRIES = 8, 6
_VOUCHED = 0.35  # the error of a log mass, two of which make a factor of 2


@dataclass(eq=False, kw_only=True, repr=False)
class PosteriorMode(Peak):
    """A local maximum of a posterior, on the unconstrained scales on which NUTS moves.

    Attributes:
        mass: Its share of the mass of the modes that were found.
        mass_error: The standard error of that mass's logarithm, where modes are rivals.
        logp: The log-density there.
        n_climbs: How many climbs ended there.
        initvals: Each free variable's value, on its own scale, for `pm.sample(initvals=...)`.
    """

    mass: float
    initvals: dict[str, Any] = field(default_factory=dict)

    def __repr__(self) -> str:
        return (
            f"PosteriorMode(mass={self.mass:.3g}, logp={self.logp:.2f}, n_climbs={self.n_climbs})"
        )


class Survey(NamedTuple):
    """What a search saw besides the modes, for a later one with a finer solver.

    Attributes:
        coordinates: Those of the points.
        optima: Where the climbs ended, however low, highest first.
        prior: Draws of the prior, but with any noise level as it is at the heaviest mode.
    """

    coordinates: Coordinates
    optima: np.ndarray
    prior: np.ndarray


@dataclass(eq=False, repr=False)
class Start(dict[str, Any]):
    """Keyword arguments of `pm.sample` that start in the heaviest mode. Print it to see them all.

    Attributes:
        modes: Those found, heaviest first. Optima with under `exp(-20)` times the heaviest's mass
            are left out.
        major: The heaviest, and any that may have 1% of the mass.
        confirmed: Whether enough climbs agreed and, if there are several modes, `unseen` is 5% or
            less. If not, the budget ended first.
        unseen: A mode to which a smaller share of the prior's draws lead may have been missed.
        n_climbs: How many were made.
        n_evaluations: Of the log-density.
    """

    modes: list[PosteriorMode]
    major: list[PosteriorMode]
    confirmed: bool
    unseen: float
    n_climbs: int
    n_evaluations: int
    survey: Survey

    def __post_init__(self) -> None:
        self["initvals"] = self.modes[0].initvals

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"survey": None}  # a model's lambdas do not pickle

    @property
    def table(self) -> pd.DataFrame:
        """A row for each mode: its mass, climbs and log-density, and each variable's entries."""
        rows = [{"mass": x.mass, "climbs": x.n_climbs, "logp": x.logp} for x in self.modes]
        return pd.concat([pd.DataFrame(rows), self._values()], axis=1).rename_axis("mode")

    def _values(self) -> pd.DataFrame:
        return pd.DataFrame(
            {
                name + (str(list(index)) if index else ""): value[index]
                for name, value in mode.initvals.items()
                for index in np.ndindex(value.shape)
            }
            for mode in self.modes
        )

    @property
    def summary(self) -> str:
        """What was found, and what to do about it."""
        major, best = self.major, self.modes[0]
        agreed = f"{best.n_climbs} of {self.n_climbs} climbs"
        if len(major) == 1:
            text = f"One mode holds the mass that was found, and {agreed} reached it."
        else:
            text = (
                f"{len(major)} modes {self._shares()}. The start is in the first, which {agreed} "
                "reached, and chains from there may never see the others. pmp.sample draws from "
                "them all; for one, pass initvals=start.modes[i].initvals."
            )
        if self.confirmed:
            return f"{text} {self.caveat}"
        return (
            f"{text} The budget ended before that was confirmed, so a heavier mode may exist. "
            "Raise `n_starts` or `max_seconds`, or narrow the priors."
        )

    @property
    def caveat(self) -> str:
        """What a confirmed search cannot vouch for."""
        return f"A mode to which under {self.unseen:.0%} of starts lead could have been missed."

    def _shares(self) -> str:
        shown = self.major[:_SHOWN_MODES]
        if (error := max(x.mass_error for x in shown)) >= ROUGH:
            return "may hold mass, in shares that could not be measured"
        text = "hold mass: about " + ", ".join(f"{x.mass:.{2 * (x.mass < 0.01)}%}" for x in shown)
        text += ", ..." * (len(self.major) > _SHOWN_MODES)
        return text + f", to within a factor of {np.exp(2 * error):.0f}" * (error > _VOUCHED)

    def __repr__(self) -> str:
        table, values = self.table.head(_SHOWN_MODES), self._values().head(_SHOWN_MODES)
        # Of many entries, those in which the modes differ most.
        contrast = (values.std(ddof=0) / values.abs().mean()).fillna(0).to_numpy()
        shown = np.sort(np.argsort(-contrast, kind="stable")[:_SHOWN_ENTRIES])
        table = table.iloc[:, [0, 1, 2, *(3 + shown)]]
        formats = {"logp": "{:.2f}".format}
        text = table.to_string(float_format="{:.3g}".format, formatters=formats)
        return f"{textwrap.fill(self.summary, 100)}\n\n{text}"

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(repr(self))  # or IPython would show a plain dict
