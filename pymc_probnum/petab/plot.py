"""A fit beside its data."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pytensor
import pytensor.tensor as pt
from arviz_plots import PlotCollection
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from pymc_probnum.diagnostics.compare import require_probability
from pymc_probnum.diagnostics.plots.canvas import MAX_PANELS, Canvas
from pymc_probnum.inputs import INTERPRETED
from pymc_probnum.model_graph.labels import posterior_of, stacked
from pymc_probnum.ode.methods import Auto

from .files import read_problem
from .model import predictions
from .problem import Measurement, PetabProblem

_N_DRAWS, _N_TIMES, _N_COLOURS, _MAX_TICKS = 100, 100, 10, 30
_STEADY_PLACE = 1.15  # times the last finite time


def plot_petab(
    problem: Any,
    fit: Any = None,
    *,
    observables: Sequence[str] | None = None,
    experiments: Sequence[str] | None = None,
    prob: float = 0.95,
    figure_kwargs: dict[str, Any] | None = None,
) -> PlotCollection:
    """The simulated observables and their measurements, in one panel for each observable.

    A time course is a median curve in a band of probability `prob`, without measurement noise. An
    observable that was measured at one time only is drawn against the experiments.

    Args:
        problem: As for `from_petab`.
        fit: What a sampler returned, or a dict with one value of each free variable. By default,
            the nominal values.
        observables: The ids of those to show. By default, all.
        experiments: Likewise. In version 1, `condition` or `preequilibration:condition`.
        prob: That of the bands.
        figure_kwargs: For Matplotlib's `subplots`.
    """
    require_probability(prob)
    problem = _selected(read_problem(problem), observable=observables, experiment=experiments)
    panels, series = [*problem.rows_by("observable")], [*problem.rows_by("experiment")]
    if len(panels) > MAX_PANELS:
        raise ValueError(
            f"There are {len(panels)} observables, but a figure holds {MAX_PANELS}. Choose some, "
            f"as in observables={panels[:2]}."
        )
    groups = _groups(problem)
    asked = [x for group in groups for x in _asked(group)]
    quantiles = _quantiles(replace(problem, measurements=asked), _draws(fit, problem), prob)
    simulated = dict(zip(asked, quantiles.T, strict=True))
    names = [name or "model" for name in series]
    canvas = Canvas(panels, names, n_columns=3, size=(3.4, 2.6), figure_kwargs=figure_kwargs)

    def draw(axes: Axes, panel: int) -> Axes:
        own = [group for group in groups if group[0].observable == panels[panel]]
        place = _lay_out(axes, [x for group in own for x in group])
        for group in own:
            colour = f"C{series.index(group[0].experiment)}"
            points = _asked(group)
            finite = [x for x in points if x.time < math.inf]
            for part in filter(None, [finite, points[len(finite) :]]):
                _draw_fit(axes, [*map(place, part)], [simulated[x] for x in part], colour)
            axes.plot([*map(place, group)], [x.value for x in group], ".", color=colour)
        is_log = problem.observables[panels[panel]].scale != "lin"
        axes.set(title=panels[panel], yscale="log" if is_log else "linear")
        axes.title.set_fontsize("medium")
        return axes

    canvas.each_panel("fit", draw)
    keys = [Line2D([], [], color=f"C{i}", marker=".", label=name) for i, name in enumerate(names)]
    return canvas.finished(keys if 1 < len(keys) <= _N_COLOURS else [])


def _selected(problem: PetabProblem, **choices: Sequence[str] | None) -> PetabProblem:
    kept = problem.measurements
    for field, chosen in choices.items():
        if chosen is not None:
            chosen, known = np.atleast_1d(chosen).tolist(), problem.rows_by(field)
            if unknown := [name for name in chosen if name not in known]:
                raise ValueError(f"`{field}s` has {unknown[0]!r}, but the data have {[*known]}.")
            kept = [x for x in kept if getattr(x, field) in chosen]
    if not kept:
        raise ValueError("None of those observables was measured in any of those experiments.")
    return replace(problem, measurements=kept)


def _groups(problem: PetabProblem) -> list[list[Measurement]]:
    """The measurements that lie on one curve."""
    groups = defaultdict(list)
    for x in problem.measurements:
        groups[x.observable, x.experiment, x.overrides[0]].append(x)
    return [*groups.values()]


def _asked(group: list[Measurement]) -> list[Measurement]:
    """Where to simulate: at the group's times, and between them."""
    times = np.unique([x.time for x in group])
    if len(finite := times[times < math.inf]) > 1:
        times = np.union1d(times, np.linspace(finite[0], finite[-1], _N_TIMES))
    return [replace(group[0], time=time) for time in times.tolist()]


def _draws(fit: Any, problem: PetabProblem) -> np.ndarray:
    """A row for each draw, and a column for each estimated parameter."""
    if fit is None:
        return np.array([[prior.start for prior in problem.estimated.values()]])
    values = fit if type(fit) is dict else {k: stacked(x) for k, x in posterior_of(fit).items()}
    if missing := [name for name in problem.estimated if name not in values]:
        raise ValueError(f"`fit` has no {', '.join(missing)}. Pass a fit of this problem.")
    draws = np.column_stack([np.ravel(values[name]) for name in problem.estimated])
    return draws[:: math.ceil(len(draws) / _N_DRAWS)]


def _quantiles(problem: PetabProblem, draws: np.ndarray, prob: float) -> np.ndarray:
    parameters = pt.vector(shape=draws.shape[1:], dtype="float64")
    simulated = predictions(problem, parameters, Auto())[0]
    simulate = pytensor.function([parameters], simulated, INTERPRETED, on_unused_input="ignore")
    values = [simulate(draw) for draw in draws]
    return np.nanquantile(values, [(1 - prob) / 2, 0.5, (1 + prob) / 2], axis=0)


def _lay_out(axes: Axes, measurements: list[Measurement]) -> Any:
    """Labels the horizontal axis. Gives the function from a measurement to its place there."""
    times = {x.time for x in measurements}
    if len(times) == 1:
        names = [*dict.fromkeys(x.experiment for x in measurements)]
        shown = names if len(names) <= _MAX_TICKS else []
        axes.set_xticks(range(len(shown)), shown, rotation=45, ha="right", fontsize="small")
        axes.set(xlabel=f"experiment, at time {times.pop():g}", xlim=(-0.5, len(names) - 0.5))
        return lambda x: names.index(x.experiment)
    first, last = min(times), max(times - {math.inf})
    steady = first + _STEADY_PLACE * (last - first or 1)
    if math.inf in times:
        ticks = np.unique(np.linspace(first, last, 3))
        axes.set_xticks([*ticks, steady], [*(f"{x:g}" for x in ticks), "∞"])
    axes.set(xlabel="time")
    return lambda x: min(x.time, steady)


def _draw_fit(axes: Axes, places: list[float], quantiles: list[np.ndarray], colour: str) -> None:
    low, median, high = np.transpose(quantiles)
    if len(places) > 1:
        axes.fill_between(places, low, high, color=colour, alpha=0.25, lw=0)
        axes.plot(places, median, color=colour, lw=1.2)
    else:
        axes.vlines(places, low, high, color=colour, alpha=0.25, lw=8)
        axes.plot(places, median, "_", color=colour, markersize=12)
