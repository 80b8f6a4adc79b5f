"""Random fields over a mesh."""

from typing import Any

import numpy as np
import skfem
from arviz_plots import PlotCollection
from matplotlib.axes import Axes
from matplotlib.tri import Triangulation

from pymc_probnum.coercion import as_array
from pymc_probnum.fem.geometry import corners
from pymc_probnum.fem.placement import is_by_element, unwrapped

from .canvas import Canvas
from .solutions import as_draws, plot_bands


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
            for each vertex, or for each of the basis's degrees of freedom. If there are as many
            elements as nodes, say which by `ByElement(draws)` or `ByNode(draws)`.
        truth: The true field, shaped like one draw.
        points: Sensors to mark, of shape `(dim, n)`.
        name: The field's name.
        figure_kwargs: For Matplotlib's `subplots`.
    """
    mesh = getattr(basis, "mesh", basis)
    if not isinstance(mesh, skfem.Mesh) or mesh.dim() > 2:
        raise ValueError(f"`basis` must be a 1-D or 2-D scikit-fem basis or mesh, not {mesh!r}.")
    values = as_draws(unwrapped(draws), "draws")
    sizes = {mesh.nelements, mesh.nvertices, getattr(basis, "N", mesh.nvertices)}
    if values.ndim != 2 or values.shape[1] not in sizes:
        raise ValueError(
            f"`draws` has shape {values.shape}, but needs rows of length "
            f"{sorted(map(int, sizes))}: one value for each element, vertex or degree of freedom."
        )
    # A basis of one function for each element has no nodes.
    nodes = {mesh.nvertices, getattr(basis, "N", mesh.nvertices)}
    nodes -= {mesh.nelements} if getattr(basis, "Nbfun", None) == 1 else set()
    by_element = is_by_element("draws", draws, values.shape[1], mesh.nelements, nodes)
    places = None if by_element else _corner_places(basis, mesh, values.shape[1])
    fields = {"mean": values.mean(axis=0), "sd": values.std(axis=0)}
    if truth is not None:
        if (truth := as_array(unwrapped(truth), "truth")).shape != values.shape[1:]:
            raise ValueError(f"`truth` has shape {truth.shape}, but a draw has {values.shape[1:]}.")
        fields = {"truth": truth} | fields
    if mesh.dim() == 1:
        x = _positions(basis, mesh, values.shape[1], places)
        plots = plot_bands(x, values, truth=truth, names=[name], figure_kwargs=figure_kwargs)
        plots.viz["plot"].item().set_xlabel("x")
        return plots

    figure_kwargs = {"layout": "compressed"} | (figure_kwargs or {})
    canvas = Canvas(list(fields), [name], n_columns=3, size=(3.7, 3.3), figure_kwargs=figure_kwargs)
    # Each element gets its own corners, since a periodic mesh has one vertex in several places.
    own = np.arange(mesh.t.size).reshape(mesh.t.shape)
    fans = [own[[0, i, i + 1]].T for i in range(1, len(own) - 1)]
    triangles = Triangulation(*corners(mesh).reshape(2, -1), np.vstack(fans))
    comparable = [field for title, field in fields.items() if title != "sd"]

    def shade(axes: Axes, panel: int) -> Any:
        title, field = list(fields.items())[panel]
        style = {"cmap": "viridis", "vmin": np.min(comparable), "vmax": np.max(comparable)}
        style = {"cmap": "magma", "vmin": 0} if title == "sd" else style
        if places is None:
            image = axes.tripcolor(triangles, facecolors=np.tile(field, len(fans)), **style)
        else:
            image = axes.tripcolor(triangles, field[places].ravel(), shading="gouraud", **style)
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


def _corner_places(basis: Any, mesh: skfem.Mesh, length: int) -> np.ndarray:
    """Where a draw of values at the nodes holds each `(corner, element)`'s."""
    if length == getattr(basis, "N", None) and basis.Nbfun > 1:
        if not np.array_equal(basis.elem.doflocs[: len(mesh.t)], mesh.refdom.p.T):
            raise ValueError(
                f"`basis` has the element {type(basis.elem).__name__}, but one with a single value "
                "at each vertex is needed. Draw one component at a time, on a Lagrange basis."
            )
        return basis.element_dofs[: len(mesh.t)]
    return mesh.t


def _positions(basis: Any, mesh: skfem.Mesh, length: int, places: np.ndarray | None) -> np.ndarray:
    """Those of a draw's entries, on a line. Values by element have no `places`."""
    if places is None:
        return corners(mesh)[0].mean(axis=0)
    if length == getattr(basis, "N", None):
        return basis.doflocs[0]
    x = np.empty(length)
    x[places] = corners(mesh)[0]
    return x
