"""Coefficient fields with few parameters. Each is a function of coordinates, for `Diffusion`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import skfem
from pytensor.graph import ancestors, graph_replace
from pytensor.scalar import Clip
from pytensor.tensor import TensorVariable
from scipy.linalg import eigh

from pymc_probnum.coercion import as_array
from pymc_probnum.inputs import INTERPRETED, as_tensor, current_shape, is_fixed, is_symbolic

from .geometry import is_periodic
from .refine import STRAIGHT_MESHES

# The quadrature rule on which a covariance is diagonalised.
MIN_NODES, NODES_PER_TERM, MAX_NODES = 600, 16, 1500
MAX_TERMS = MAX_NODES // 3
ENTRIES_AT_ONCE = 2**20

type FunctionOfX = Callable[[Any], TensorVariable]


def _as_weights(weights: Any, n: int) -> TensorVariable:
    weights = as_tensor(weights, "weights")
    if weights.ndim != 1 or current_shape(weights) not in ((n,), None):
        raise ValueError(
            f"`weights` has shape {current_shape(weights)}, but needs {n}: one for each term."
        )
    return weights


def _columns(x: Any) -> Any:
    """Coordinates `(dim, ...)` as `(dim, n)`."""
    return x.reshape((x.type.shape[0], -1)) if is_symbolic(x) else x.reshape(len(x), -1)


def _shaped_like(values: TensorVariable, x: Any) -> TensorVariable:
    return values if x.ndim == 2 else values.reshape(x.shape[1:])


class AffineField:
    """`mean + sum(weights[j] * modes[j](x))`, as a function of the coordinates `x`.

    Args:
        weights: One for each mode. May be a random variable.
        modes: Functions of `x`.
        mean: A scalar or a function of `x`.
    """

    def __init__(self, weights: Any, modes: Sequence[Callable], mean: Any = 1.0) -> None:
        if not (isinstance(modes, Sequence) and modes and all(map(callable, modes))):
            raise TypeError("`modes` must be a list of functions of the coordinates.")
        self.weights, self.modes, self.mean = _as_weights(weights, len(modes)), modes, mean

    @classmethod
    def piecewise(
        cls, weights: Any, *, amplitude: float = 0.9, decay: float = 3, mean: Any = 1.0
    ) -> FunctionOfX:
        """Gantner, Schillings and Schwab's field, on as many equal cells of (0, 1) as weights.

        On cell `j`, counted from 1, it is `mean + amplitude * weights[j] / j**decay`.
        """
        weights = as_tensor(weights, "weights")
        shape = current_shape(weights)
        if shape is None or len(shape) != 1:
            raise ValueError(f"`weights` has shape {shape}, but must be a vector of known length.")
        values = amplitude * weights / np.arange(1.0, shape[0] + 1) ** decay

        def field(x: Any) -> TensorVariable:
            cells = (shape[0] * x[0]).clip(0, shape[0] - 1).astype("int64")
            return (mean(x) if callable(mean) else mean) + values[cells]

        return field

    def __call__(self, x: Any) -> TensorVariable:
        x = x if is_symbolic(x) else as_array(x, "x")
        columns = _columns(x)
        zeros = 0 * columns[0]  # gives a constant mode a value at every point
        modes = as_tensor([mode(columns) + zeros for mode in self.modes], "modes")
        mean = self.mean(columns) if callable(self.mean) else self.mean
        return _shaped_like(mean + self.weights @ modes, x)


class GaussianField(ABC):
    """A Gaussian field, as a linear map of `terms` standard normal weights."""

    terms: int

    @abstractmethod
    def _weighted(self, weights: TensorVariable) -> FunctionOfX:
        """That map, as a function of coordinates `(dim, n)`."""

    def gaussian(self, weights: Any, *, mean: Any = 0.0, sigma: Any = 1.0) -> FunctionOfX:
        """`mean + sigma * field`, as a function of `x`, given standard normal `weights`.

        `mean` is a scalar or a function of `x`. All three may be random variables.
        """
        deviation = self._weighted(as_tensor(sigma, "sigma") * _as_weights(weights, self.terms))

        def field(x: Any) -> TensorVariable:
            x = x if is_symbolic(x) else as_array(x, "x")
            columns = _columns(x)
            return _shaped_like((mean(columns) if callable(mean) else mean) + deviation(columns), x)

        return field

    def log_gaussian(self, weights: Any, *, mean: Any = 0.0, sigma: Any = 1.0) -> FunctionOfX:
        """The exponential of `gaussian`: a positive field."""
        logarithm = self.gaussian(weights, mean=mean, sigma=sigma)
        return lambda x: pt.exp(logarithm(x))


class KarhunenLoeve(GaussianField):
    """The leading terms of a Gaussian field's Karhunen-Loeve expansion over a mesh's domain.

    The modes are functions of the coordinates, so the field is the same on every mesh.

    Args:
        domain: A scikit-fem mesh or basis. Only the region that it covers matters.
        cov: A PyMC covariance function with fixed parameters, such as
            `pm.gp.cov.Matern52(2, ls=0.3)`.
        terms: How many modes to keep.

    Attributes:
        eigenvalues: Each mode's variance, largest first.
        explained: The share of the field's variance that they hold together.
    """

    def __init__(self, domain: Any, cov: pm.gp.cov.Covariance, terms: int) -> None:
        mesh = getattr(domain, "mesh", domain)
        if not (isinstance(mesh, skfem.Mesh) and isinstance(cov, pm.gp.cov.Covariance)):
            raise TypeError(
                "KarhunenLoeve takes a scikit-fem mesh and a PyMC covariance function, such as "
                "pm.gp.cov.Matern52(2, ls=0.3)."
            )
        if not (isinstance(terms, int | np.integer) and 1 <= terms <= MAX_TERMS):
            raise ValueError(f"`terms` is {terms!r}, but must be a whole number, 1 to {MAX_TERMS}.")
        if cov.input_dim != mesh.dim():
            raise ValueError(
                f"`cov` has input_dim={cov.input_dim}, but the mesh has {mesh.dim()} dimensions."
            )
        self.cov, self.terms = cov, int(terms)
        self._latest: tuple[np.ndarray, np.ndarray] | None = None
        self._nodes, volumes = _even_rule(
            mesh, min(max(NODES_PER_TERM * terms, MIN_NODES), MAX_NODES)
        )
        root = np.sqrt(volumes)
        matrix = root[:, None] * self._covariance(self._nodes.T) * root
        values, vectors = eigh(matrix, subset_by_index=(len(root) - terms, len(root) - 1))
        self.eigenvalues, vectors = values[::-1].clip(0), vectors[:, ::-1]
        self.explained = float(self.eigenvalues.sum() / np.trace(matrix))
        # A mode's sign is arbitrary. Fix it by a projection that no symmetry makes zero.
        vectors *= np.sign(np.exp(np.linspace(0, -1, len(root))) @ vectors)
        # Nystrom's formula. Modes below rounding error would be noise, and are left at zero.
        kept = self.eigenvalues > 1e-13 * self.eigenvalues[0]
        self._expansion = (
            root[:, None] * vectors / np.sqrt(np.where(kept, self.eigenvalues, np.inf))
        )

    def _covariance(self, x: np.ndarray) -> np.ndarray:
        matrix = self.cov(pt.constant(x.T), pt.constant(self._nodes))
        if not is_fixed(matrix):
            raise TypeError(
                "`cov` depends on a random variable, but the modes are computed once. Fix its "
                "parameters; a random amplitude goes in `sigma`."
            )
        # Distances are clipped at 0, which PyTensor would interpret entry by entry.
        bounded = {
            var: pt.minimum(pt.maximum(*var.owner.inputs[:2]), var.owner.inputs[2])
            for var in ancestors([matrix])
            if var.owner and isinstance(getattr(var.owner.op, "scalar_op", None), Clip)
        }
        return graph_replace(matrix, bounded, strict=False).eval(mode=INTERPRETED)

    def modes(self, x: Any) -> np.ndarray:
        """Each mode times its standard deviation, at `x`: shape `(terms, *x.shape[1:])`."""
        x = as_array(x, "x")
        if x.ndim < 2 or len(x) != self.cov.input_dim:
            raise ValueError(f"`x` has shape {x.shape}, but ({self.cov.input_dim}, n) is needed.")
        if self._latest is None or not np.array_equal(self._latest[0], x):
            self._latest = x, self._evaluate(x)  # an error model asks for the same points again
        return self._latest[1].copy()

    def _evaluate(self, x: np.ndarray) -> np.ndarray:
        columns = _columns(x)
        parts = np.array_split(columns, 1 + x[0].size * len(self._nodes) // ENTRIES_AT_ONCE, axis=1)
        modes = np.hstack([(self._covariance(part) @ self._expansion).T for part in parts])
        return np.ascontiguousarray(modes).reshape(self.terms, *x.shape[1:])

    def _weighted(self, weights: TensorVariable) -> FunctionOfX:
        def field(x: Any) -> TensorVariable:
            if is_symbolic(x):
                return self.cov(x.T, self._nodes) @ (self._expansion @ weights)
            return weights @ pt.constant(self.modes(x))

        return field


def _even_rule(mesh: skfem.Mesh, limit: int) -> tuple[np.ndarray, np.ndarray]:
    """Nodes `(n, dim)` and weights: the domain's centroid and volume in each box of a grid."""
    if is_periodic(mesh):  # which scikit-fem cannot refine; its elements, unjoined, will do
        mesh = STRAIGHT_MESHES[mesh.refdom](mesh.doflocs, mesh.dofs.element_dofs)
    mesh = replace(mesh, _boundaries=None, _subdomains=None)
    while mesh.nelements < 4 * limit:
        mesh = mesh.refined()
    basis = skfem.Basis(mesh, mesh.elem(), intorder=2)
    x, volumes = _columns(np.asarray(basis.global_coordinates())), basis.dx.ravel()
    low, lengths = mesh.p.min(axis=1, keepdims=True), np.ptp(mesh.p, axis=1, keepdims=True)
    side = (volumes.sum() / limit) ** (1 / len(x))
    while True:
        counts = np.maximum(lengths // side, 1).astype(int)
        boxes = ((x - low) / lengths * counts).astype(int)
        which = np.unique(np.ravel_multi_index(boxes, counts[:, 0], "clip"), return_inverse=True)[1]
        if which.max() < limit:
            break
        side *= 1.1
    weights = np.bincount(which, volumes)
    return np.transpose([np.bincount(which, volumes * row) / weights for row in x]), weights
