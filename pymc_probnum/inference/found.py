"""What `find_start` found, in numbers and in words."""

import textwrap
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from pymc_probnum.model_graph.coordinates import Coordinates

from .climb import Peak

_SHOWN_MODES, _SHOWN_ENTRIES = 8, 6


@dataclass(eq=False, kw_only=True, repr=False)
class PosteriorMode(Peak):
    """A local maximum of a posterior, on the unconstrained scales on which NUTS moves.

    Attributes:
        mass: Its share of the mass of the modes that were found, by Laplace's approximation.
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


class Start(dict[str, Any]):
    """Keyword arguments of `pm.sample` that start in the heaviest mode. Print it to see them all.

    Attributes:
        modes: Those found, heaviest first. Optima with a density under `exp(-20)` times the
            heaviest's are left out.
        major: The heaviest, and any with 1% of the mass; 0.01% in a hierarchy, where it is rough.
        confirmed: Whether enough climbs agreed. If not, the budget ended first.
        n_climbs: How many were made.
        n_evaluations: Of the log-density.
    """

    def __init__(
        self,
        modes: list[PosteriorMode],
        n_major: int,
        confirmed: bool,
        n_climbs: int,
        n_evaluations: int,
        coordinates: Coordinates | None = None,
    ) -> None:
        super().__init__(initvals=modes[0].initvals)
        self.modes, self.major, self.confirmed = modes, modes[:n_major], confirmed
        self.n_climbs, self.n_evaluations = n_climbs, n_evaluations
        self.coordinates: Any = coordinates

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"coordinates": None}  # a model's lambdas do not pickle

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
            masses = ", ".join(
                f"{x.mass:.{0 if x.mass > 0.01 else 2}%}" for x in major[:_SHOWN_MODES]
            )
            masses += ", ..." * (len(major) > _SHOWN_MODES)
            text = (
                f"{len(major)} modes hold mass: about {masses}. The start is in the heaviest, "
                f"which {agreed} reached, and chains from there may never see the others. "
                "pmp.sample draws from them all; for one, pass initvals=start.modes[i].initvals."
            )
        if not self.confirmed:
            text += (
                " The budget ended before that was confirmed, so a heavier mode may exist. Raise "
                "`n_starts` or `max_seconds`, or narrow the priors."
            )
        return text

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
