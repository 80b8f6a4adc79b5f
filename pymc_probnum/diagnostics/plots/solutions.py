"""Random solutions over time, as ensembles and as bands."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import xarray as xr
from arviz_plots import PlotCollection
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.lines import Line2D
from matplotlib.patheffects import withStroke

from pymc_probnum.coercion import as_array
from pymc_probnum.diagnostics.compare import require_probability
from pymc_probnum.model_graph.labels import stacked

from .canvas import TRUTH, Canvas


def plot_ensemble(
    times: Any,
    paths: Any,
    *,
    truth: Any = None,
    observed: tuple[Any, Any] | None = None,
    names: Sequence[str] | None = None,
    figure_kwargs: dict[str, Any] | None = None,
) -> PlotCollection:
    """Every path of an ensemble and their mean, in one panel for each state.

    Args:
        times: The paths' times.
        paths: Of shape `(draws, times)` or `(draws, times, states)`, or a variable of a fit with
            `chain` and `draw`. A dict overlays several by label.
        truth: The true solution at `times`.
        observed: Data, as `(times, values)`. NaN marks what was not measured.
        names: The states' names.
        figure_kwargs: For Matplotlib's `subplots`.
    """
    panels = _PathPanels(times, paths, names, figure_kwargs)

    def members(axes: Axes, panel: int, series: int, colour: Any) -> LineCollection:
        values = panels.paths[series][..., panel]
        segments = np.stack(np.broadcast_arrays(panels.times, values), axis=-1)
        alpha = float(np.clip(20 / len(values), 0.04, 0.6))
        lines = LineCollection(segments, colors=colour, alpha=alpha, lw=0.6, rasterized=True)
        axes.add_collection(lines)
        return lines

    panels.canvas.each_series("paths", members)
    keys = [
        Line2D([], [], color=f"C{i}", alpha=0.4, lw=0.8, label=f"{label}{len(values)} paths")
        for i, (label, values) in enumerate(zip(panels.prefixes, panels.paths, strict=True))
    ]
    return panels.finished(truth, observed, keys)


def plot_bands(
    times: Any,
    paths: Any,
    *,
    truth: Any = None,
    observed: tuple[Any, Any] | None = None,
    names: Sequence[str] | None = None,
    prob: float = 0.95,
    figure_kwargs: dict[str, Any] | None = None,
) -> PlotCollection:
    """The mean and a pointwise, equal-tailed band of probability `prob`.

    Suits posterior predictive draws. The other arguments are those of `plot_ensemble`.
    """
    require_probability(prob)
    panels = _PathPanels(times, paths, names, figure_kwargs)

    def band(axes: Axes, panel: int, series: int, colour: Any) -> Any:
        values = np.ma.masked_invalid(panels.paths[series][..., panel]).filled(np.nan)
        low, high = np.nanquantile(values, [(1 - prob) / 2, (1 + prob) / 2], axis=0)
        label = f"{panels.prefixes[series]}{100 * prob:g}% band"
        return axes.fill_between(
            panels.times, low, high, color=colour, alpha=0.3, lw=0, label=label
        )

    panels.canvas.each_series("band", band)
    return panels.finished(truth, observed, [])


class _PathPanels:
    """Paths as `(draws, times, states)` in order of time, and a panel for each state."""

    def __init__(self, times: Any, paths: Any, names: Any, figure_kwargs: Any) -> None:
        times = as_array(times, "times")
        if times.ndim != 1:
            raise ValueError(f"`times` has shape {times.shape}, but must be a vector.")
        self._order = np.argsort(times)
        self.times = times[self._order]
        labelled = paths if isinstance(paths, Mapping) else {"": paths}
        self.prefixes = [f"{label}: " if label != "" else "" for label in labelled]
        self.paths = []
        for values in labelled.values():
            values = as_draws(values, "paths")
            if values.ndim < 2 or values.shape[1] != len(times):
                raise ValueError(
                    f"`paths` has shape {values.shape}, but (draws, {len(times)}) or "
                    f"(draws, {len(times)}, states) is needed."
                )
            self.paths.append(values.reshape(len(values), len(times), -1)[:, self._order])
        n_states = self.paths[0].shape[-1]
        names = [f"state {i}" for i in range(n_states)] if names is None else np.atleast_1d(names)
        if any(values.shape[-1] != len(names) for values in self.paths):
            widths = [values.shape[-1] for values in self.paths]
            raise ValueError(f"There are {len(names)} `names`, but the paths have {widths} states.")
        few = n_states <= 3
        self.canvas = Canvas(
            names,
            list(labelled),
            n_columns=1 if few else 4,
            size=(8, 2.4) if few else (2.6, 2),
            figure_kwargs=figure_kwargs,
        )
        for axes, name in zip(self.canvas.axes, names, strict=True):
            axes.set(xlabel="time", ylabel=name)

    def _states(self, values: Any, name: str, n_times: int) -> np.ndarray:
        values, shape = as_array(values, name), (n_times, len(self.canvas.axes))
        if values.shape[:1] != shape[:1] or values.size != np.prod(shape):
            raise ValueError(f"`{name}` has shape {values.shape}, but {shape} is needed.")
        return values.reshape(shape)

    def finished(self, truth: Any, observed: Any, keys: list[Line2D]) -> PlotCollection:
        def mean(axes: Axes, panel: int, series: int, colour: Any) -> Line2D:
            values = np.ma.masked_invalid(self.paths[series][..., panel]).mean(axis=0)
            style = {"color": colour, "path_effects": [withStroke(linewidth=3, foreground="white")]}
            return axes.plot(self.times, values, label=f"{self.prefixes[series]}mean", **style)[0]

        self.canvas.each_series("mean", mean)
        if truth is not None:
            true = self._states(truth, "truth", len(self.times))[self._order]
            self.canvas.each_panel(
                "truth",
                lambda axes, i: axes.plot(self.times, true[:, i], label="truth", **TRUTH)[0],
            )
        if observed is not None:
            if not (isinstance(observed, tuple) and len(observed) == 2):
                raise TypeError("`observed` must be a tuple: (times, values).")
            when = as_array(observed[0], "observed")
            data = self._states(observed[1], "observed", len(when))
            self.canvas.each_panel(
                "observed", lambda axes, i: axes.plot(when, data[:, i], "k.", label="data")[0]
            )
        return self.canvas.finished(keys)


def as_draws(values: Any, name: str) -> np.ndarray:
    """An array, with the chains of a fit's variable joined along its first axis."""
    is_sampled = isinstance(values, xr.DataArray) and {"chain", "draw"} <= set(values.dims)
    return as_array(stacked(values) if is_sampled else values, name)
