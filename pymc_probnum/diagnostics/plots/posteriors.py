"""Posteriors beside one another and the truth."""

from collections.abc import Mapping, Sequence
from typing import Any

import arviz_plots as azp
import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from pymc_probnum.diagnostics.compare import require_probability, shared_posteriors, true_values
from pymc_probnum.model_graph.labels import columns, entries

from .canvas import TRUTH, Canvas, add_legend, layout


def plot_posteriors(
    fits: Mapping[Any, Any],
    *,
    truth: Any = None,
    var_names: Any = None,
    prob: float = 0.95,
    **kwargs: Any,
) -> azp.PlotCollection:
    """Each parameter's posteriors overlaid, with their means, their intervals and the truth.

    Args:
        fits: What `pm.sample` returned, by label.
        truth: True values by name, for all the variables or some.
        var_names: The variables to draw; by default those that all the fits have.
        prob: The probability in each interval.
        **kwargs: For `arviz.plot_dist`.
    """
    require_probability(prob)
    posteriors = shared_posteriors(fits, var_names)
    if coords := kwargs.pop("coords", None):
        posteriors = {label: posterior.sel(coords) for label, posterior in posteriors.items()}
    draws = {str(label): columns(posterior) for label, posterior in posteriors.items()}
    first, fewest = next(iter(draws.values())), min(map(len, draws.values()))
    names = [name for name in first if all(name in x and x[name].std() > 0 for x in draws.values())]
    if not names:
        raise ValueError("None of these variables varies in every fit, so none has a density.")
    figure = layout(len(names), kwargs.setdefault("col_wrap", 4), (3.2, 2.7))
    visuals: dict[str, Any] = {"point_estimate_text": False, "title": False, "remove_axis": False}
    visuals |= {"face": {"alpha": 0.2}, "credible_interval": {"width": 2.5}}
    # ArviZ needs fits of one length. Quantiles, unlike thinning, keep each marginal as it is.
    levels = (np.arange(fewest) + 0.5) / fewest
    thinned = {label: x[names].quantile(levels) for label, x in draws.items()}
    plots = azp.plot_dist(
        {
            label: xr.Dataset({name: ("draw", x[name].to_numpy()) for name in names})
            for label, x in thinned.items()
        },
        sample_dims=["draw"],
        ci_prob=prob,
        backend="matplotlib",
        figure_kwargs=figure | kwargs.pop("figure_kwargs", {}),
        visuals=visuals | kwargs.pop("visuals", {}),
        # Intervals go below the axis of the densities, one row for each fit.
        **{"ci_kind": "eti", "y": -0.4 * np.arange(1, len(draws) + 1)} | kwargs,
    )
    for name in names:
        axes = plots.get_viz("plot", name)
        axes.set(xlabel=name, ylabel="density", yticks=[])
        axes.locator_params("x", nbins=5)
    colours = plots.aes["color"]["mapping"].to_numpy()
    handles = [Line2D([], [], color=c, label=x) for x, c in zip(draws, colours, strict=True)]
    summary = f"mean, {100 * prob:g}% interval"
    handles.append(Line2D([], [], color="grey", marker="o", linewidth=2.5, label=summary))
    if truth is not None:
        true = entries(true_values(truth, fits, next(iter(posteriors.values())))).dropna()
        marks = xr.Dataset({name: true[name] for name in names if name in true})
        plots.map(_mark, "truth", data=marks, ignore_aes="all")
        handles.append(Line2D([], [], label="truth", **TRUTH))
    return add_legend(plots, handles)


def _mark(value: xr.DataArray, target: Axes) -> Line2D:
    return target.axvline(value.item(), **TRUTH)


def plot_contours(
    panels: Mapping[Any, Mapping[Any, Any]],
    var_names: Sequence[str],
    *,
    truth: Any = None,
    probs: Sequence[float] = (0.5, 0.95),
    figure_kwargs: dict[str, Any] | None = None,
) -> azp.PlotCollection:
    """Joint posteriors of two parameters, overlaid in panels that share their axes.

    Args:
        panels: For each panel's title, fits by label, such as one for each step size. A label has
            the same colour in every panel.
        var_names: Two scalar variables, or entries such as `"theta[1]"`.
        truth: True values by name.
        probs: The mass inside each contour.
        figure_kwargs: For Matplotlib's `subplots`.
    """
    if isinstance(var_names, str) or len(var_names) != 2:
        raise ValueError(f"`var_names` is {var_names!r}, but two names are needed.")
    if not panels or any(isinstance(fits, xr.DataTree) for fits in panels.values()):
        raise TypeError('`panels` must be a dict of dicts, as in {"plain": {"h = 0.1": idata}}.')
    require_probability(*probs)
    names, variables = list(var_names), list(dict.fromkeys(x.split("[")[0] for x in var_names))
    posteriors = [shared_posteriors(fits, variables) for fits in panels.values()]
    draws = [{label: columns(x) for label, x in fits.items()} for fits in posteriors]
    held = next(iter(draws[0].values())).columns
    if missing := [name for name in names if name not in held]:
        raise ValueError(f"`var_names` has {missing}, but the entries are {list(held)}.")
    labels = list(dict.fromkeys(label for fits in draws for label in fits))
    canvas = Canvas(
        list(panels),
        labels,
        n_columns=3,
        size=(4.2, 3.8),
        figure_kwargs=figure_kwargs,
        sharex=True,
        sharey=True,
    )

    outlines: list[np.ndarray] = []

    def contours(axes: Axes, panel: int, series: int, colour: Any) -> Any:
        if labels[series] not in draws[panel]:
            return None
        x, y, density = _joint_density(draws[panel][labels[series]][names].to_numpy())
        ordered = np.sort(density, axis=None)[::-1]
        levels = ordered[np.searchsorted(np.cumsum(ordered) / ordered.sum(), probs)]
        drawn = axes.contour(x, y, density, np.unique(levels), colors=[colour], linewidths=1.3)
        outlines.extend(path.vertices for path in drawn.get_paths())
        return drawn

    canvas.each_series("contours", contours)
    masses = " and ".join(f"{100 * prob:g}%" for prob in sorted(probs))
    for axes, title in zip(canvas.axes, panels, strict=True):
        axes.set(title=f"{title}: {masses} regions", xlabel=names[0], ylabel=names[1])
    if truth is not None:
        first = next(iter(panels.values()))
        true = entries(true_values(truth, first, next(iter(posteriors[0].values()))))
        x, y = true.reindex(names)
        style = {"marker": "+", "markersize": 13, "markeredgewidth": 2, "label": "truth"}
        canvas.each_panel("truth", lambda axes, _: axes.plot(x, y, "k", ls="", **style)[0])
        outlines.append(np.array([[x, y]]))
    low, high = np.nanmin(np.vstack(outlines), axis=0), np.nanmax(np.vstack(outlines), axis=0)
    xlim, ylim = np.transpose([low - 0.08 * (high - low), high + 0.08 * (high - low)])
    for axes in canvas.axes:
        axes.set(xlim=xlim, ylim=ylim)
    return canvas.finished(Line2D([], [], color=f"C{i}", label=x) for i, x in enumerate(labels))


def _joint_density(points: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A density estimate on a grid aligned with the draws, so that a thin ridge stays thin."""
    if not np.ptp(points, axis=0).all() or abs(np.corrcoef(points.T)[0, 1]) > 1 - 1e-12:
        raise ValueError(
            "One of `var_names` is constant or fixed by the other, as in a simplex of two, so they "
            "have no joint density. Choose another pair, or use plot_posteriors."
        )
    centre, root = points.mean(axis=0), np.linalg.cholesky(np.cov(points.T))
    normals = np.linalg.solve(root, (points - centre).T)
    bandwidth = 1.3 * len(points) ** (-1 / 6)
    normals *= np.sqrt(1 - min(bandwidth, 0.9) ** 2)  # so that smoothing keeps the variance
    ticks = np.linspace(normals.min(axis=1) - 1, normals.max(axis=1) + 1, 80).T
    across, up = np.exp(-(((ticks[:, :, None] - normals[:, None]) / bandwidth) ** 2) / 2)
    grid = np.stack(np.meshgrid(*ticks, indexing="ij"), axis=-1) @ root.T + centre
    return grid[..., 0], grid[..., 1], across @ up.T
