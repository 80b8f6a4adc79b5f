"""The panels, legend and styles that all the plots share."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import xarray as xr
from arviz_plots import PlotCollection
from matplotlib.artist import Artist
from matplotlib.axes import Axes

TRUTH: dict[str, Any] = {"color": "black", "linestyle": "--", "linewidth": 1.2}
MAX_PANELS = 40


def layout(n_panels: int, n_columns: int, size: tuple[float, float]) -> dict[str, Any]:
    """Figure arguments that give each panel `size` inches, and leave room for the legend."""
    if n_panels > MAX_PANELS:
        raise ValueError(
            f"That would take {n_panels} panels, but the limit is {MAX_PANELS}. Select fewer "
            "variables or entries."
        )
    width, height = size[0] * min(n_panels, n_columns), size[1] * math.ceil(n_panels / n_columns)
    return {"figsize": (max(width, 6), height + 0.5), "layout": "constrained"}


def add_legend(plots: PlotCollection, handles: Iterable[Artist]) -> PlotCollection:
    """One legend below all the panels, where it can hide nothing."""
    figure = plots.get_viz("figure")
    unique = {str(handle.get_label()): handle for handle in handles}
    if unique:
        room = figure.get_figwidth() / (0.75 + 0.075 * max(map(len, unique)))
        n_rows = math.ceil(len(unique) / max(int(room), 1))
        legend = figure.legend(
            unique.values(),
            unique,
            loc="outside lower center",
            ncols=math.ceil(len(unique) / n_rows),
            frameon=False,
        )
        plots.viz["legend"] = xr.DataArray(np.array(legend, dtype=object))
    return plots


class Canvas:
    """A `PlotCollection` with named panels, and a colour for each named series."""

    def __init__(
        self,
        panels: Sequence[Any],
        series: Sequence[Any],
        *,
        n_columns: int,
        size: tuple[float, float],
        figure_kwargs: dict[str, Any] | None,
        **sharing: bool,
    ) -> None:
        coords = {"panel": [*map(str, panels)], "series": [*map(str, series)]}
        places = xr.DataArray(np.zeros((len(panels), len(series))), coords, name="layers")
        self.plots = PlotCollection.wrap(
            places.to_dataset(),
            cols=["panel"],
            col_wrap=n_columns,
            aes={"color": ["series"]},
            color=[f"C{i}" for i in range(len(series))],
            backend="matplotlib",
            figure_kwargs=layout(len(panels), n_columns, size) | sharing | (figure_kwargs or {}),
        )
        self.axes: list[Axes] = list(self.plots.viz["plot"].to_numpy())

    def each_series(self, name: str, draw: Callable[[Axes, int, int, Any], Any]) -> None:
        """Store `draw(axes, panel, series, colour)` as the visual `name`."""

        def visual(_: Any, target: Axes, color: Any, isel: dict, **__: Any) -> Any:
            return draw(target, isel["panel"], isel["series"], color)

        self.plots.map(visual, name, subset_info=True)

    def each_panel(self, name: str, draw: Callable[[Axes, int], Any]) -> None:
        """Store `draw(axes, panel)` as the visual `name`."""

        def visual(_: Any, target: Axes, isel: dict, **__: Any) -> Any:
            return draw(target, isel["panel"])

        self.plots.map(visual, name, ignore_aes="all", subset_info=True)

    def finished(self, first: Iterable[Artist] = ()) -> PlotCollection:
        """The collection, with a legend of `first` and of everything that was given a label."""
        labelled = [x for axes in self.axes for x in axes.get_legend_handles_labels()[0]]
        return add_legend(self.plots, [*first, *labelled])
