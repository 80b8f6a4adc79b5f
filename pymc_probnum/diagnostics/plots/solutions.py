"""Random solutions: ensembles and bands over time, and fields over a mesh."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import skfem
import xarray as xr
from arviz_plots import PlotCollection
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.lines import Line2D
from matplotlib.patheffects import withStroke
from matplotlib.tri import Triangulation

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
    courses = _Courses(times, paths, names, figure_kwargs)

    def members(axes: Axes, panel: int, series: int, colour: Any) -> LineCollection:
        values = courses.paths[series][..., panel]
        segments = np.stack(np.broadcast_arrays(courses.times, values), axis=-1)
        alpha = float(np.clip(20 / len(values), 0.04, 0.6))
        lines = LineCollection(segments, colors=colour, alpha=alpha, lw=0.6, rasterized=True)
        axes.add_collection(lines)
        return lines

    courses.canvas.each_series("paths", members)
    keys = [
        Line2D([], [], color=f"C{i}", alpha=0.4, lw=0.8, label=f"{label}{len(values)} paths")
        for i, (label, values) in enumerate(zip(courses.prefixes, courses.paths, strict=True))
    ]
    return courses.finished(truth, observed, keys)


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
    courses = _Courses(times, paths, names, figure_kwargs)

    def band(axes: Axes, panel: int, series: int, colour: Any) -> Any:
        values = np.ma.masked_invalid(courses.paths[series][..., panel]).filled(np.nan)
        low, high = np.nanquantile(values, [(1 - prob) / 2, (1 + prob) / 2], axis=0)
        label = f"{courses.prefixes[series]}{100 * prob:g}% band"
        return axes.fill_between(
            courses.times, low, high, color=colour, alpha=0.3, lw=0, label=label
        )

    courses.canvas.each_series("band", band)
    return courses.finished(truth, observed, [])


class _Courses:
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
            values = _draws(values, "paths")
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


def _draws(values: Any, name: str) -> np.ndarray:
    is_sampled = isinstance(values, xr.DataArray) and {"chain", "draw"} <= set(values.dims)
    return as_array(stacked(values) if is_sampled else values, name)


def plot_field(
    basis: Any,
    draws: Any,
    *,
    truth: Any = None,
    points: Any = None,
    name: str = "field",
    figure_kwargs: dict[str, Any] | None = None,
) -> PlotCollection:
    """A field's mean and standard deviation over a 2-D mesh, or its mean and band over a 1-D one.

    Args:
        basis: A scikit-fem basis or mesh.
        draws: A row for each draw, or a variable of a fit. It has one value for each element,
            for each vertex, or for each of the basis's degrees of freedom.
        truth: The true field, shaped like one draw.
        points: Sensors to mark, of shape `(dim, n)`.
        name: The field's name.
        figure_kwargs: For Matplotlib's `subplots`.
    """
    mesh = getattr(basis, "mesh", basis)
    if not isinstance(mesh, skfem.Mesh) or mesh.dim() > 2:
        raise ValueError(f"`basis` must be a 1-D or 2-D scikit-fem basis or mesh, not {mesh!r}.")
    values = _draws(draws, "draws")
    sizes = {mesh.nelements, mesh.nvertices, getattr(basis, "N", mesh.nvertices)}
    if values.ndim != 2 or values.shape[1] not in sizes:
        raise ValueError(
            f"`draws` has shape {values.shape}, but needs rows of length "
            f"{sorted(map(int, sizes))}: one value for each element, vertex or degree of freedom."
        )
    fields = {"mean": values.mean(axis=0), "sd": values.std(axis=0)}
    if truth is not None:
        if (truth := as_array(truth, "truth")).shape != values.shape[1:]:
            raise ValueError(f"`truth` has shape {truth.shape}, but a draw has {values.shape[1:]}.")
        fields = {"truth": truth} | fields
    by_element = values.shape[1] == mesh.nelements
    if mesh.dim() == 1:
        nodes = mesh.p if values.shape[1] == mesh.nvertices else getattr(basis, "doflocs", mesh.p)
        x = mesh.p[0, mesh.t].mean(axis=0) if by_element else nodes[0]
        plots = plot_bands(x, values, truth=truth, names=[name], figure_kwargs=figure_kwargs)
        plots.viz["plot"].item().set_xlabel("x")
        return plots

    figure_kwargs = {"layout": "compressed"} | (figure_kwargs or {})
    canvas = Canvas(list(fields), [name], n_columns=3, size=(3.7, 3.3), figure_kwargs=figure_kwargs)
    fans = [mesh.t[[0, i, i + 1]].T for i in range(1, len(mesh.t) - 1)]
    triangles = Triangulation(*mesh.p, np.vstack(fans))
    comparable = [field for title, field in fields.items() if title != "sd"]

    def shade(axes: Axes, panel: int) -> Any:
        title, field = list(fields.items())[panel]
        style = {"cmap": "viridis", "vmin": np.min(comparable), "vmax": np.max(comparable)}
        style = {"cmap": "magma", "vmin": 0} if title == "sd" else style
        if by_element:
            image = axes.tripcolor(triangles, facecolors=np.tile(field, len(fans)), **style)
        else:  # a Lagrange basis numbers the vertices first
            image = axes.tripcolor(triangles, field[: mesh.p.shape[1]], shading="gouraud", **style)
        axes.figure.colorbar(image, ax=axes)
        axes.set(title=f"{name}: {title}", xlabel="x", ylabel="y", aspect="equal")
        axes.margins(0)
        return image

    canvas.each_panel("field", shade)
    if points is not None:
        sensors = as_array(points, "points")
        if sensors.ndim != 2 or len(sensors) != 2:
            raise ValueError(f"`points` has shape {sensors.shape}, but (2, n) is needed.")
        dots = {"markerfacecolor": "white", "markeredgecolor": "black", "markersize": 4}
        canvas.each_panel(
            "points", lambda axes, _: axes.plot(*sensors, "o", label="sensors", **dots)[0]
        )
    return canvas.finished()
