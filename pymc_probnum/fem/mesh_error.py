"""Zero-mean `LocalErrorNoise` for a mesh: its error, estimated from a solve in a richer space."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable

from pymc_probnum.linalg.sparse_ops import product
from pymc_probnum.noise import LocalErrorNoise
from pymc_probnum.noise.low_rank import LowRankGaussian
from pymc_probnum.output_noise import REMAINDER, local_error, richardson
from pymc_probnum.remainder.sizes import TINY_VARIANCE, smooth_root

from .coefficient import Coefficient
from .equation import Equation, as_rows
from .geometry import locate, shape_functions
from .space import Space, interpolation

# Chosen for coverage and width on linearised inverse problems, not derived.
QUADRATIC_REMAINDER = 0.22
ROUGHNESS = 0.5
DENSE_RULE_ERROR = 0.3  # in the source's integrals, as a share of the usual rule's


def mesh_error(
    equation: Equation, solve: Callable[[Equation], TensorVariable], noise: LocalErrorNoise
) -> LowRankGaussian:
    """The outputs under `noise`. `solve` gives an equation's fields, a row for each time."""
    richer = equation.enriched
    fields, better = solve(equation), solve(richer)
    solution, reference = equation.observed(fields), richer.observed(better)
    if richer.space.degree == equation.space.degree:
        error, share = richardson(solution, reference, equation.space.degree + 1), REMAINDER
    else:
        # One more degree gains a factor of about h, and the field's relative error is about h**2.
        relative = _relative_variance(fields, equation.space, better, richer.space)
        error, share = reference - solution, QUADRATIC_REMAINDER * (relative + 1e-12) ** 0.25
    extra_directions = []
    if equation.coefficient.function:
        perturbed = richer.observed(solve(_with_perturbed_coefficient(equation, richer)))
        extra_directions.append(perturbed - reference)
    if richer.dense_source:
        sparser = richer.observed(solve(replace(richer, dense_source=False)))
        extra_directions.append(DENSE_RULE_ERROR * (sparser - reference))
    outputs = local_error(solution, error, noise, share, extra_directions, solution.ndim - 1)
    widening = np.sqrt(_outputs_per_cell(equation) * richer.computed)
    return replace(outputs, spread=outputs.spread * widening)


def _relative_variance(
    fields: TensorVariable, space: Space, better: TensorVariable, richer: Space
) -> TensorVariable:
    """The mean square of `better - fields`, as a share of itself plus the variance of `better`."""
    prolongation = interpolation(space.basis, richer.basis)[richer.used]
    *leading, _ = fields.type.shape
    fields, better = as_rows(fields), as_rows(better)
    if len(richer.used) < richer.basis.N:
        better = better[:, richer.used]
    squared = ((better - product(fields, prolongation.T)) ** 2).mean(axis=1, keepdims=True)
    share = squared / (squared + better.var(axis=1, keepdims=True) + TINY_VARIANCE)
    return share.reshape((*leading, 1))


def _with_perturbed_coefficient(equation: Equation, richer: Equation) -> Equation:
    """The richer equation, with its coefficient lowered by as much as elements fail to follow it.

    A jump inside an element leaves an error of first order in every polynomial space, which their
    difference does not show. This changes the outputs by about that much.
    """
    basis = richer.space.basis
    smooth = shape_functions(equation.space.basis.elem, basis.X)[0].T
    unresolved = np.eye(len(smooth)) - smooth @ np.linalg.pinv(smooth)

    def varying(x: np.ndarray, t: np.ndarray | None) -> TensorVariable:
        values = equation.coefficient.at(x, None if t is None else t[:, 0])
        rows, columns = values.type.shape
        if columns == 1:
            return values
        values = values.reshape((rows, *basis.dx.T.shape))
        variance = (pt.tensordot(pt.log(values), unresolved, (1, 1)) ** 2).mean(axis=2)
        lowered = values * pt.exp(-ROUGHNESS * smooth_root(variance))[:, None]
        return lowered.reshape((rows, columns))

    coefficient = varying if equation.coefficient.takes_time else partial(varying, t=None)
    return replace(richer, coefficient=Coefficient("coefficient", coefficient))


def _outputs_per_cell(equation: Equation) -> np.ndarray:
    """How many outputs lie in the same part of an element as each, and so share its error."""
    counts = np.ones(equation.readout.shape[0])
    if (points := equation.sensors.points) is not None:
        cells, X = locate(equation.space.basis.mesh, points)
        parts = np.vstack([cells, np.floor(2 * X.clip(0, 0.99))])
        _, which, sizes = np.unique(parts, axis=1, return_inverse=True, return_counts=True)
        counts[: len(cells)] = sizes[which.ravel()]
    return counts
