"""A sparse-grid interpolant as a PyTensor expression. Imported only when one is asked for."""

import numpy as np
import pytensor.tensor as pt
from scipy.interpolate import CubicSpline

from pymc_probnum.estimators.priors import Marginal, Priors

from .grid import SparseGrid


def interpolant(
    priors: Priors,
    grid: SparseGrid,
    surpluses: np.ndarray,
    shape: tuple[int, ...],
    parameters: object,
) -> pt.TensorVariable:
    if isinstance(parameters, list | tuple):
        parameters = pt.concatenate([pt.as_tensor(part).ravel() for part in parameters])
    x = pt.atleast_1d(pt.as_tensor(parameters).astype("float64"))
    if x.type.shape[-1] not in (None, priors.dim):
        raise ValueError(f"The parameters must have shape (..., {priors.dim}), got {x.type.shape}.")
    x = pt.specify_shape(x, (*x.type.shape[:-1], priors.dim))
    t = (x - priors.shift) / priors.width
    for marginal, columns in priors.columns.items():
        if marginal.width is None:
            t = t[..., columns].set(_normal_score(marginal, x[..., columns]))

    table, levels = _table(grid, t)
    basis = pt.mul(1.0, *(table[..., places] for places in _factors(grid, levels)))
    return (basis @ surpluses).reshape((*x.shape[:-1], *shape), ndim=x.ndim - 1 + len(shape))


def _table(grid: SparseGrid, t: pt.TensorVariable) -> tuple[pt.TensorVariable, int]:
    """The one-dimensional functions side by side: ones, each level's first, each level's second."""
    used = np.zeros(len(grid.rules), int)
    np.maximum.at(used, grid.layout[1:, 2], grid.layout[1:, 3])
    levels = max(int(used.max()) // 2, 1)
    nodes = np.arange(1, 2 * levels + 1)
    roots = grid.tables.roots[grid.rule_of[:, None], nodes].T
    scale = grid.tables.scale[grid.rule_of[:, None], nodes].T * (nodes[:, None] <= used)
    t, paired = t[..., None, :], ~np.isnan(roots[1, ::2])
    first = scale[::2] * (t - roots[0, ::2]) * (paired * t - np.where(paired, roots[1, ::2], -1))
    # A running product in log2(levels) steps; the gradient of cumprod fails at a zero.
    for step in 2 ** np.arange((levels - 1).bit_length()):
        later = first[..., step:, :] * first[..., :-step, :]
        first = pt.concatenate([first[..., :step, :], later], axis=-2)
    rows = [pt.ones_like(t), first, first * scale[1::2] * (t - roots[0, 1::2])]
    return pt.concatenate(rows, axis=-2).flatten(t.ndim - 1), levels


def _factors(grid: SparseGrid, levels: int) -> np.ndarray:
    """For each basis function (a column), its factors' places in the table; 0 holds a one."""
    left, right, dim, node = grid.layout.T
    places = ((node + 1) // 2 + levels * (1 - node % 2)) * len(grid.rules) + dim
    rest = np.where(right < 0, 0, left)
    places[0] = rest[0] = 0
    at, rows = np.arange(grid.size), [places]
    while (at := rest[at]).any():
        rows.append(places[at])
    return np.array(rows)


def _normal_score(marginal: Marginal, x: pt.TensorVariable) -> pt.TensorVariable:
    """A spline of z against the log of the distance from the bound, or asinh if there is none."""
    low, high = marginal.support
    z = np.linspace(-8, 8, 2001)
    knots = marginal.parameter(z)
    if np.isfinite(low) or np.isfinite(high):
        sign, bound = (1.0, low) if np.isfinite(low) else (-1.0, high)
        with np.errstate(divide="ignore"):
            knots, v = sign * np.log(sign * (knots - bound)), sign * pt.log(sign * (x - bound))
    else:
        centre, width = knots[1000], knots[1100] - knots[1000]
        knots, v = np.arcsinh((knots - centre) / width), pt.arcsinh((x - centre) / width)
    keep = np.isfinite(knots) & (np.diff(np.nan_to_num(knots), prepend=-np.inf) > 1e-9)
    spline = CubicSpline(knots[keep], z[keep])
    v = pt.clip(v, spline.x[0], spline.x[-1])
    piece = pt.searchsorted(pt.as_tensor(spline.x[1:-1]), v)
    offset, (a, b, c, d) = v - pt.as_tensor(spline.x)[piece], (pt.as_tensor(c) for c in spline.c)
    return ((a[piece] * offset + b[piece]) * offset + c[piece]) * offset + d[piece]
