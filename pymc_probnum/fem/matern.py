"""A Matern field with as many unknowns as a mesh, from its stochastic PDE.

`(1 - ls**2 laplacian / (2 nu)) ** (nu / 2 + dim / 4) u` is white noise. On the user's own domain,
any boundary condition would distort `u`. So it is solved on a tensor grid that reaches far beyond.
There the Laplacian's eigenvectors are products of those along each axis, so any power of the
operator is a few small matrix products, whatever the length scale.
"""

import itertools
import math
import warnings
from numbers import Real
from typing import Any

import numpy as np
import pytensor.tensor as pt
import skfem
from pytensor.tensor import TensorVariable
from scipy.linalg import eigh

from pymc_probnum.inputs import as_tensor, current_shape, current_value, is_fixed, is_symbolic
from pymc_probnum.linalg.sparse_ops import product, spreading

from .geometry import corners, nodes
from .random_fields import FunctionOfX, GaussianField

REACH = 4  # of the grid beyond the mesh, in lengths of the mesh's longest side
GROWTH = 2.0  # from one cell to the next, out there
MAX_CELLS, MAX_GRID = 2000, 5_000_000  # along one axis, and in all
MAX_EXCESS = 8  # cells of the grid for each node of the mesh, as when that is graded
FINEST = 1e-5  # as a share of an axis: smaller cells would spoil the smallest eigenvalues


class MaternField(GaussianField):
    """A Gaussian field with a Matern correlation, as fine as a mesh, up to its very boundary.

    `gaussian` and `log_gaussian` turn `terms` standard normal weights into a function of `x`.

    Args:
        domain: A scikit-fem basis or mesh, in one, two or three dimensions. The field has about
            its resolution, and is periodic along any axis along which it is.
        ls: The length scale, as in `pm.gp.cov.Matern32`, or one for each axis. It may be a random
            variable.
        nu: The smoothness: 0.5 for an exponential correlation, 1.5 for `Matern32`, and so on.
        spacing: The field's resolution, in place of the mesh's. The same weights then give the
            same field on every mesh of one domain.

    Attributes:
        terms: How many weights the field takes.
    """

    def __init__(
        self, domain: Any, ls: Any, *, nu: float = 1.5, spacing: float | None = None
    ) -> None:
        if not isinstance(mesh := getattr(domain, "mesh", domain), skfem.Mesh):
            raise TypeError(
                f"`domain` is a {type(domain).__name__}, but must be a scikit-fem basis or mesh."
            )
        _require_positive(nu, "nu")
        ticks = _following(domain) if spacing is None else _evenly(mesh, spacing)
        reach = REACH * max(map(np.ptp, ticks))
        self._axes = [
            _GridAxis(x, None if _wraps(mesh, axis) else reach) for axis, x in enumerate(ticks)
        ]
        self._shape = tuple(len(axis.eigenvalues) for axis in self._axes)
        self.terms = math.prod(self._shape)

        lengths = _as_lengths(ls, ticks)
        eigenvalues = np.ix_(*(axis.eigenvalues for axis in self._axes))
        operator = 1 + sum(lengths[i] ** 2 * x for i, x in enumerate(eigenvalues)) / (2 * nu)
        self._amplitudes = _folded(operator ** -(nu / 2 + len(ticks) / 4))
        self._covariances = _folded(
            _along_axes([axis.products for axis in self._axes], self._amplitudes**2)
        )

    def _weighted(self, weights: TensorVariable) -> FunctionOfX:
        spectrum = self._amplitudes * weights.reshape(self._shape)
        values = _along_axes([axis.modes for axis in self._axes], spectrum)

        def field(x: Any) -> TensorVariable:
            if (rows := x.type.shape[0] if is_symbolic(x) else len(x)) != len(self._axes):
                raise ValueError(
                    f"`x` has {rows} rows, but needs {len(self._axes)}: one for each coordinate, "
                    "with a column for each point. A table of points needs transposing."
                )
            located = [axis.locate(x[i]) for i, axis in enumerate(self._axes)]
            linear = [[(k, 1 - s), (k + 1, s)] for k, s in located]
            squared = [
                [(2 * k, (1 - s) ** 2), (2 * k + 1, 2 * s * (1 - s)), (2 * k + 2, s**2)]
                for k, s in located
            ]
            # Dividing by each point's own sd leaves it exact, however coarse the grid.
            variances = _interpolated(self._covariances, squared)
            return _interpolated(values, linear) * _folded(variances**-0.5)

        return field


class _GridAxis:
    """The eigenpairs of `-d2/dx2`, by linear elements with lumped masses.

    Args:
        ticks: The nodes across the mesh.
        reach: How far the line goes on beyond them, or None if it closes on itself.

    Attributes:
        modes: A row for each tick, and a column for each eigenvalue.
        products: Each of those rows times itself, and then times the next.
    """

    def __init__(self, ticks: np.ndarray, reach: float | None) -> None:
        self.ticks, cells = ticks, np.diff(ticks)
        if reach is None:
            masses, inner = (cells + np.roll(cells, 1)) / 2, np.arange(len(ticks)) % len(cells)
            masses[0] *= 1 + 1e-6  # or each sine and its cosine could come out in any mixture
        else:
            before, after = _growing(cells[0], reach)[::-1], _growing(cells[-1], reach)
            inner = len(before) + np.arange(len(ticks))
            cells = np.r_[before, cells, after]
            left, right = np.r_[cells[0], cells], np.r_[cells, cells[-1]]
            # With geometric means for masses, a few growing cells act as the whole half-line does.
            masses = np.sqrt(left * right)
            masses[inner] = (left + right)[inner] / 2
        identity = np.eye(len(masses))
        slopes = (np.roll(identity, 1, axis=1) - identity)[: len(cells)] / np.sqrt(masses)
        values, vectors = eigh(slopes.T @ (slopes / cells[:, None]))
        self.eigenvalues = np.r_[0, values[1:].clip(0)]
        vectors *= np.sign(np.exp(np.linspace(0, -1, len(masses))) @ vectors + vectors[inner[0]])
        self.modes = (vectors / np.sqrt(masses)[:, None])[inner]
        twice = self.modes.repeat(2, axis=0)
        self.products = twice[:-1] * twice[1:]

    def locate(self, x: Any) -> tuple[Any, Any]:
        """The cell that holds each coordinate, and the share of the way across it.

        A tensor's value is not known yet, so outside the grid its share is NaN.
        """
        ticks, cells, xp = self.ticks, np.diff(self.ticks), pt if is_symbolic(x) else np
        is_in = (x >= ticks[0] - cells[0]) & (x <= ticks[-1] + cells[-1])  # curved elements bulge
        if xp is np and not is_in.all():
            raise ValueError(
                f"`x` has the coordinate {x[~is_in][0]}, but the field's mesh spans "
                f"[{ticks[0]}, {ticks[-1]}] there. Build it on a mesh that covers every point."
            )
        cell = xp.searchsorted(ticks[1:-1], x)
        return cell, xp.where(is_in, (x - xp.take(ticks, cell)) / xp.take(cells, cell), np.nan)


def _growing(cell: float, reach: float) -> np.ndarray:
    count = math.ceil(math.log(1 + reach * (GROWTH - 1) / cell, GROWTH))
    return cell * GROWTH ** np.arange(count)


def _along_axes(matrices: list[np.ndarray], array: TensorVariable) -> TensorVariable:
    """`array`, multiplied along each axis by a matrix."""
    for matrix in matrices:  # each pass moves the first axis to the end
        array = array.reshape((matrix.shape[1], -1)).T @ np.ascontiguousarray(matrix.T)
    return array.reshape([len(matrix) for matrix in matrices])


def _interpolated(array: TensorVariable, stencils: list[list[tuple[Any, Any]]]) -> TensorVariable:
    """Sums of a grid's entries, given pairs of indices and weights along each axis."""
    places, shares = [], []
    for corner in itertools.product(*stencils):
        place, share = 0, 1.0
        for length, (index, weight) in zip(array.type.shape, corner, strict=True):
            place, share = place * length + index, share * weight
        places.append(place)
        shares.append(share)
    if is_symbolic(shares):
        return sum(w * array.ravel()[i] for i, w in zip(places, shares, strict=True))
    matrix = spreading(np.transpose(shares), np.transpose(places), math.prod(array.type.shape))
    return product(_folded(array.reshape((1, matrix.shape[1]))), matrix.T)[0]


def _folded(tensor: TensorVariable) -> TensorVariable:
    return pt.constant(current_value(tensor)) if is_fixed(tensor) else tensor


def _following(domain: Any) -> list[np.ndarray]:
    """Ticks along each axis, as close as the nodes of the smallest element that lies there."""
    shapes = nodes(mesh := getattr(domain, "mesh", domain))
    element = getattr(domain, "elem", None) if domain is not mesh else None
    element = getattr(element, "elem", element)  # of a vector, the element of each component
    on_edge = ("interior_dofs", "facet_dofs", "edge_dofs")[mesh.dim() - 1]
    degree = 1 + getattr(element, on_edge, 0)
    profiles = [_cells_so_far(x.min(axis=0), x.max(axis=0)) for x in shapes]
    counts = np.array([min(degree * so_far[-1], MAX_CELLS) for _, so_far in profiles])
    most = min(MAX_EXCESS * mesh.nvertices * degree ** mesh.dim(), MAX_GRID)
    counts *= min(1, most / counts.prod()) ** (1 / len(counts))
    return [
        np.interp(np.linspace(0, so_far[-1], max(round(count), 1) + 1), so_far, x)
        for count, (x, so_far) in zip(counts, profiles, strict=True)
    ]


def _cells_so_far(lows: np.ndarray, highs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Coordinates, and the integral up to each of one over the shortest interval that holds it."""
    x, places = np.unique(np.r_[lows, highs], return_inverse=True)
    spans = np.unique(places.reshape(2, -1), axis=1)
    lengths = np.maximum(x[spans[1]] - x[spans[0]], FINEST * np.ptp(x))
    shortest = np.full(len(x) - 1, lengths.max())
    for k in np.argsort(-lengths):
        shortest[spans[0, k] : spans[1, k]] = lengths[k]
    return x, np.r_[0, np.cumsum(np.diff(x) / shortest)]


def _evenly(mesh: skfem.Mesh, spacing: float) -> list[np.ndarray]:
    _require_positive(spacing, "spacing")
    lows, highs = nodes(mesh).min(axis=(1, 2)), nodes(mesh).max(axis=(1, 2))
    counts = np.ceil((highs - lows) / spacing * (1 - 1e-9))
    if counts.max() > MAX_CELLS or counts.prod() > MAX_GRID:
        raise ValueError(
            f"`spacing` is {spacing}, which needs {' x '.join(f'{n:.0f}' for n in counts)} cells, "
            f"but the limits are {MAX_CELLS:,} along an axis and {MAX_GRID:,} in all."
        )
    return [np.linspace(a, b, int(n) + 1) for a, b, n in zip(lows, highs, counts, strict=True)]


def _wraps(mesh: skfem.Mesh, axis: int) -> bool:
    """Whether one vertex lies at both ends of this axis, as on a periodic mesh."""
    x = corners(mesh)[axis]
    share = (x - x.min()) / np.ptp(x)
    return bool(np.isin(mesh.t[share < FINEST], mesh.t[share > 1 - FINEST]).any())


def _require_positive(value: Any, name: str) -> None:
    if not (isinstance(value, Real) and 0 < float(value) < np.inf):
        raise ValueError(f"`{name}` is {value!r}, but must be a fixed, positive number.")


def _as_lengths(ls: Any, ticks: list[np.ndarray]) -> TensorVariable:
    """One for each axis."""
    ls, dim = as_tensor(ls, "ls"), len(ticks)
    if (shape := current_shape(ls) or (dim,) * ls.ndim) not in ((), (1,), (dim,)):
        raise ValueError(
            f"`ls` has shape {shape}, but must be a scalar, or one length for each of {dim} axes."
        )
    lengths = pt.specify_shape(ls, shape) * np.ones(dim)
    if (today := current_value(lengths)) is not None:
        if not (np.isfinite(today) & (today > 0)).all():
            raise ValueError(f"`ls` is {today}, but must be positive, and so must its prior be.")
        if (today < (finest := np.array([np.diff(x).min() for x in ticks]))).any():
            warnings.warn(
                f"`ls` is {today}, but the field's nodes are {finest} apart, so it is smoother "
                "than that. Pass a `spacing` of a third of `ls`, or less.",
                stacklevel=3,
            )
    return lengths
