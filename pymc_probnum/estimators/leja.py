"""Nested one-dimensional rules: Leja points, with a hierarchical polynomial basis on them.

Level 0 is one node and each further level adds two. Level k adds the basis functions w(t) and
w(t) (t - c), where w vanishes at all earlier nodes and c lies midway between the two new ones. On
symmetric nodes the first is odd and the second even, so only the second adds to an integral.
"""

from functools import cache

import numpy as np
from scipy.special import erf

MAX_LEVEL = 128


class Rule:
    """Interpolation and quadrature on nested nodes, for a measure given on a fine mesh."""

    def __init__(
        self, nodes: np.ndarray, mesh: np.ndarray, log_mass: np.ndarray, log_density: np.ndarray
    ) -> None:
        self.nodes, self.mesh, self.log_mass, self.log_density = nodes, mesh, log_mass, log_density
        self.levels = len(nodes) // 2
        mass = np.exp(log_mass - log_mass.max())
        mass /= mass.sum()
        self._cdf = np.cumsum(mass)

        # Function i is an earlier one times scale[i] (t - roots[i, 0]) (t - roots[i, 1]), where
        # NaN stands for a missing factor. The scale gives each a mean square of 1.
        self.roots = np.full((len(nodes), 2), np.nan)
        self.roots[1:2, 0] = nodes[0]
        self.roots[2::2, 0] = (nodes[1::2] + nodes[2::2]) / 2
        self.roots[3::2] = nodes[1:-2].reshape(-1, 2)
        self.scale = np.ones(len(nodes))
        on_mesh = np.empty((len(nodes), len(mesh)))
        on_mesh[0] = np.sqrt(mass)
        for i in range(1, len(nodes)):
            row = on_mesh[predecessor(i)] * self._factor(i, mesh)
            self.scale[i] = 1 / np.sqrt(row @ row)
            on_mesh[i] = row * self.scale[i]

        self.means = on_mesh @ on_mesh[0]
        # Half the mesh gives the same means unless the density has a kink or a gap.
        halved = on_mesh[:9, ::2] @ on_mesh[0, ::2] / mass[::2].sum()
        self.accuracy = float(np.abs(halved - self.means[:9]).max())
        # A mean can be small by accident, which says nothing about the levels after it.
        self.envelope = np.abs(self.means)
        for first in (1, 2):
            self.envelope[first::2] = np.maximum.accumulate(self.envelope[first::2][::-1])[::-1]
        self.to_surplus = self._invert(self.basis(nodes).T)

    def basis(self, t: np.ndarray, count: int | None = None) -> np.ndarray:
        """The first `count` basis functions at `t`, one a row."""
        rows = np.ones((count or len(self.nodes), len(t)))
        for i in range(1, len(rows)):
            rows[i] = rows[predecessor(i)] * self._factor(i, t) * self.scale[i]
        return rows

    def quantile(self, probability: np.ndarray) -> np.ndarray:
        return self.mesh[np.searchsorted(self._cdf[:-1], probability)]

    def spans(self, mass: float) -> bool:
        """Whether the first level's nodes leave less than this mass beyond them on each side."""
        low, high = self.mesh[self._cdf.searchsorted([mass, 1 - mass])]
        return bool(self.nodes[:3].min() <= low and high <= self.nodes[:3].max())

    def _factor(self, i: int, t: np.ndarray) -> np.ndarray:
        first, second = self.roots[i]
        return t - first if np.isnan(second) else (t - first) * (t - second)

    @staticmethod
    def _invert(matrix: np.ndarray) -> np.ndarray:
        # Substitution by levels: pivoting across them would mix rows of very different size.
        inverse = np.eye(len(matrix))
        for i in range(1, len(matrix), 2):
            pair = slice(i, i + 2)
            rest = inverse[pair] - matrix[pair, :i] @ inverse[:i]
            inverse[pair] = np.linalg.solve(matrix[pair, pair], rest)
        return inverse


def predecessor(i: int) -> int:
    """The basis function that function `i` is a multiple of."""
    return max(i - 1 - i % 2, 0)


@cache
def uniform_rule() -> Rule:
    """Symmetrised Leja points on [-1, 1]: 0, +-1, +-0.57735, +-0.83994, ..."""
    candidates = np.cos(np.linspace(0, np.pi / 2, 8192))[1:-1]
    nodes = _symmetrised_leja([0.0, 1.0, -1.0], candidates, 0.0, MAX_LEVEL)
    z = np.linspace(-9, 9, 4097)
    return Rule(nodes, erf(z / np.sqrt(2)), -(z**2) / 2, np.zeros(len(z)))


@cache
def normal_rule() -> Rule:
    """Symmetrised Leja points weighted by the square root of the standard normal density."""
    z = np.linspace(-26, 26, 4097)
    return Rule(_symmetrised_leja([0.0], z[z > 0], 0.5, 64), z, -(z**2) / 2, -(z**2) / 2)


def weighted_rule(
    mesh: np.ndarray, log_mass: np.ndarray, log_density: np.ndarray, first: int, levels: int
) -> Rule:
    """Leja points for any density, chosen from the mesh and starting at `mesh[first]`."""
    chosen = [first]
    # Beyond this the mass underflows, and a node would see nothing.
    merit = np.where(log_mass > log_mass.max() - 400, log_density / 2, -np.inf)
    spacing = 1e-9 * np.abs(mesh[np.isfinite(merit)]).max()
    while len(chosen) <= 2 * levels:
        distance = np.abs(mesh - mesh[chosen[-1]])
        merit += np.log(distance, out=np.full(len(mesh), -np.inf), where=distance > spacing)
        if merit.max() == -np.inf:
            break
        chosen.append(int(merit.argmax()))
    return Rule(mesh[chosen[: (len(chosen) - 1) // 2 * 2 + 1]], mesh, log_mass, log_density)


def _symmetrised_leja(
    start: list[float], candidates: np.ndarray, curvature: float, levels: int
) -> np.ndarray:
    """Each new pair +-t maximises exp(-curvature t^2 / 2) times the distances to earlier nodes."""
    nodes = np.array(start)
    merit = np.log(np.abs(candidates[:, None] - nodes)).sum(1) - curvature * candidates**2 / 2
    while len(nodes) <= 2 * levels:
        t = candidates[merit.argmax()]
        for _ in range(4):
            inverse = 1 / (t - nodes)
            t += (inverse.sum() - curvature * t) / (inverse @ inverse + curvature)
        nodes = np.append(nodes, [t, -t])
        merit += np.log(np.abs(candidates**2 - t**2) + 1e-300)
    return nodes
