"""What is observed of a field: its values at points, linear functionals of it, or all of it."""

from typing import Any

import numpy as np
import skfem
from pytensor.graph import Constant
from scipy import sparse

from pymc_probnum.coercion import as_array
from pymc_probnum.inputs import is_symbolic

from .assembly import Assembler
from .coefficient import Coefficient
from .curved import onto_mesh
from .space import Space, interpolation


def as_points(value: Any, name: str, dim: int) -> np.ndarray:
    """Fixed coordinates of shape `(dim, n)`."""
    if is_symbolic(value):
        raise TypeError(
            f"`{name}` is a tensor, but fixed coordinates are needed. To predict at other points, "
            "build a second forward model from the same variables."
        )
    points = as_array(value, name)
    if points.ndim < 2 and (dim == 1 or points.size == dim):
        points = points.reshape(dim, -1)
    if points.ndim != 2 or len(points) != dim or not points.size:
        raise ValueError(
            f"`{name}` has shape {points.shape}, but ({dim}, n) is needed: one row for each "
            "coordinate and one column for each point. A table of points needs transposing."
        )
    if not np.isfinite(points).all():
        raise ValueError(f"`{name}` holds NaN or an infinite value; drop those points.")
    return points


class Sensors:
    """The arguments `points` and `functionals`, as a matrix on any space of the problem."""

    def __init__(self, basis: skfem.CellBasis, points: Any, functionals: Any) -> None:
        self.basis, self.whole_field = basis, points is None and functionals is None
        self.points = None
        if points is not None:
            self.points = onto_mesh(basis.mesh, as_points(points, "points", basis.mesh.dim()))
        self.forms: list[Any] = []
        self.weights = None
        if callable(functionals):
            functionals = [functionals]
        if self.whole_field:
            self.weights = sparse.eye_array(basis.N, format="csr")
        elif isinstance(functionals, list | tuple) and functionals and callable(functionals[0]):
            self.forms = list(functionals)
        elif functionals is not None:
            self.weights = _as_weights(functionals, basis.N)

    def matrix(self, space: Space) -> sparse.csr_array:
        blocks = [] if self.points is None else [space.probes(self.points)]
        blocks += [sparse.csr_array(_integrals(form, space)[None]) for form in self.forms]
        if self.weights is not None:
            blocks.append(self.weights @ interpolation(space.basis, self.basis))
        return sparse.vstack(blocks, format="csr")


def _integrals(form: Any, space: Space) -> np.ndarray:
    if isinstance(form, skfem.LinearForm):
        return form.assemble(space.basis)
    integrals = Assembler(space).load(Coefficient("functionals", form))
    if not (callable(form) and isinstance(integrals, Constant)):
        raise TypeError(
            "Each of `functionals` must be a LinearForm, or a function of `x` written with NumPy. "
            "For weights that are random, observe the whole field and multiply by them."
        )
    return integrals.data[0]


def _as_weights(matrix: Any, n: int) -> sparse.csr_array:
    if not sparse.issparse(matrix):
        matrix = np.atleast_2d(as_array(matrix, "functionals"))
    if matrix.ndim != 2 or matrix.shape[1] != n:
        raise ValueError(
            f"`functionals` has shape {matrix.shape}, but needs a row for each functional and a "
            f"column for each of the basis's {n} degrees of freedom."
        )
    weights = sparse.csr_array(matrix, dtype=float)
    weights.check_format()  # SciPy builds a matrix without looking at its indices
    if not np.isfinite(weights.data).all():
        raise ValueError("`functionals` holds NaN or an infinite value; weights must be finite.")
    return weights
