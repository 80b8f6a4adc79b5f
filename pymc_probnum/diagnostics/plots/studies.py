"""Coverage, rates of convergence, and error against work."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from arviz_plots import PlotCollection
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import NullFormatter
from scipy import stats

from pymc_probnum.diagnostics.convergence import ConvergenceStudy
from pymc_probnum.diagnostics.coverage import CoverageStudy

from .canvas import TRUTH, Canvas


def plot_coverage(
    studies: CoverageStudy | Mapping[Any, CoverageStudy],
    *,
    figure_kwargs: dict[str, Any] | None = None,
) -> PlotCollection:
    """How often the regions of each probability held the truth: jointly, and for each parameter.

    A curve below the diagonal is overconfident. A calibrated one stays inside the grey band at
    95% of probabilities. Beyond seven parameters, their intervals are pooled in one panel.

    Args:
        studies: The result of `coverage_study`, or several by label.
        figure_kwargs: For Matplotlib's `subplots`.
    """
    studies = _labelled(studies, CoverageStudy, "measured")
    levels = [_levels(study) for study in studies.values()]
    panels = [name for name in levels[0] if all(name in x for x in levels)]
    canvas = Canvas(
        panels, list(studies), n_columns=4, size=(2.9, 2.9), figure_kwargs=figure_kwargs
    )
    nominal = np.linspace(0, 1, 201)
    n = min(study.fits.sizes["dataset"] for study in studies.values())
    low, high = np.divide(stats.binom.interval(0.95, n, nominal), n)

    def curve(axes: Axes, panel: int, series: int, colour: Any) -> Line2D:
        held = (levels[series][panels[panel]][:, None] <= nominal).mean(axis=0)
        return axes.plot(nominal, held, color=colour, label=str(list(studies)[series]))[0]

    canvas.each_series("coverage", curve)
    canvas.each_panel("ideal", lambda axes, _: axes.plot([0, 1], [0, 1], label="ideal", **TRUTH)[0])
    chance = {"color": "0.88", "zorder": 0, "label": f"chance, in {n} data sets"}
    canvas.each_panel("chance", lambda axes, _: axes.fill_between(nominal, low, high, **chance))
    for axes, title in zip(canvas.axes, panels, strict=True):
        axes.set(title=title, xlabel="stated probability", ylabel="share holding the truth")
    return canvas.finished()


def _levels(study: CoverageStudy) -> dict[str, np.ndarray]:
    """The probability of the smallest region that holds the truth; infinite for a failed fit."""
    fits = study.fits
    single = abs(2 * fits["quantile"] - 1).where(fits.converged, np.inf)
    levels = {"joint region": fits["level"].where(fits.converged, np.inf).to_numpy()}
    if fits.sizes["parameter"] > 7:
        return levels | {"single parameters": single.to_numpy().ravel()}
    return levels | {name: single.sel(parameter=name).to_numpy() for name in fits.parameter.values}


def plot_convergence(
    studies: ConvergenceStudy | Mapping[Any, ConvergenceStudy],
    *,
    norms: str | Sequence[str] | None = None,
    figure_kwargs: dict[str, Any] | None = None,
) -> PlotCollection:
    """The strong error against the step on logarithmic axes, with fitted slopes.

    Args:
        studies: The result of `convergence_study`, or several by label.
        norms: Columns of the studies' tables, for a panel each; by default the first.
        figure_kwargs: For Matplotlib's `subplots`.
    """
    tables = {label: x.table for label, x in _labelled(studies, ConvergenceStudy, "error").items()}
    first = next(iter(tables.values()))
    panels = [first.columns[0]] if norms is None else np.atleast_1d(norms).tolist()
    if missing := [name for name in panels if any(name not in x for x in tables.values())]:
        raise ValueError(f"`norms` has {missing}, but the studies measured {list(first)}.")
    curves = {
        name: {label: (x.index, x[name], True) for label, x in tables.items()} for name in panels
    }
    canvas = _rates(curves, figure_kwargs)
    for axes, name in zip(canvas.axes, panels, strict=True):
        axes.set(xlabel="step", ylabel=f"strong error, {name} norm")
        axes.set_xticks(first.index, [f"{step:.3g}" for step in first.index])
        axes.xaxis.set_minor_formatter(NullFormatter())
    return canvas.plots


def plot_work(
    table: pd.DataFrame,
    work: str | Sequence[str] = "work",
    *,
    fitted: Any = None,
    figure_kwargs: dict[str, Any] | None = None,
) -> PlotCollection:
    """Estimators' error against their work on logarithmic axes, with fitted slopes.

    Args:
        table: A row for each run, with its `method`, its `error` and its work.
        work: The column that holds the work, or several for a panel each.
        fitted: A mask of the rows that the slopes are fitted to. The others are drawn hollow.
        figure_kwargs: For Matplotlib's `subplots`.
    """
    panels = np.atleast_1d(work).tolist()
    if missing := [name for name in ["method", "error", *panels] if name not in table]:
        raise ValueError(f"`table` has no column {missing}; its columns are {list(table)}.")
    runs = table.assign(fitted=True if fitted is None else fitted)
    methods = dict(list(runs.groupby("method", sort=False)))
    curves = {
        name: {method: (x[name], x["error"], x["fitted"]) for method, x in methods.items()}
        for name in panels
    }
    canvas = _rates(curves, figure_kwargs)
    for axes, name in zip(canvas.axes, panels, strict=True):
        axes.set(xlabel=name if "work" in name else f"{name} work", ylabel="error")
    return canvas.plots


def _rates(curves: dict[str, dict[Any, tuple]], figure_kwargs: Any) -> Canvas:
    """For each panel and label: x, y, and a mask of the points to fit a power law to."""
    labels = list(next(iter(curves.values())))
    size = (4.8, 3.2 + 0.22 * len(labels))
    canvas = Canvas(list(curves), labels, n_columns=3, size=size, figure_kwargs=figure_kwargs)

    def arrays(panel: int, series: int) -> tuple[np.ndarray, ...]:
        x, y, used = np.broadcast_arrays(*list(curves.values())[panel][labels[series]])
        return x, y, used & (y > 0) & np.isfinite(y)

    def points(axes: Axes, panel: int, series: int, colour: Any) -> Any:
        x, y, used = arrays(panel, series)
        axes.set(xscale="log", yscale="log")
        return axes.scatter(x, y, facecolors=np.where(used, colour, "none"), edgecolors=colour)

    def line(axes: Axes, panel: int, series: int, colour: Any) -> Line2D:
        x, y, used = arrays(panel, series)
        if len(set(x[used])) < 2:
            return axes.plot([], [], color=colour, label=f"{labels[series]}: no slope")[0]
        slope, intercept = np.polyfit(np.log(x[used]), np.log(y[used]), 1)
        ends = np.array([x[used].min(), x[used].max()])
        label = f"{labels[series]}: slope {slope:.2f}"
        return axes.plot(ends, np.exp(intercept) * ends**slope, color=colour, label=label)[0]

    canvas.each_series("points", points)
    canvas.each_series("fit", line)
    # Slopes differ between panels, so each has its own legend.
    below = {"loc": "upper center", "bbox_to_anchor": (0.5, -0.18), "frameon": False}
    canvas.each_panel("legend", lambda axes, _: axes.legend(**below))
    return canvas


def _labelled(studies: Any, kind: type, label: str) -> Mapping[Any, Any]:
    studies = {label: studies} if isinstance(studies, kind) else studies
    if not (
        isinstance(studies, Mapping)
        and studies
        and all(isinstance(x, kind) for x in studies.values())
    ):
        raise TypeError(f"`studies` must be a {kind.__name__}, or a dict of them by label.")
    return studies
