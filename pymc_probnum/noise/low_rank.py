"""A Gaussian whose covariance is diagonal plus low-rank, and its conditioning on noisy data."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from pytensor.graph import vectorize_graph
from pytensor.tensor import TensorVariable

from pymc_probnum.inputs import current_shape, current_value, random_variables, replaced
from pymc_probnum.linalg.sequential_logp import SequentialLogp

MAX_COVARIANCE_ENTRIES = 50_000_000
# Past this rank a dense Cholesky factor is faster than the filter, unless data far outnumber it.
MAX_FILTERED_RANK, MIN_DATA_PER_RANK = 40, 8
_TRIED_RANGES = (0.25, 0.75), (-1, 1), (-30, 30), (1e3, 1e6), (-1e6, -1e3), *[(-1e6, 1e6)] * 5

type TensorFunction = Callable[[TensorVariable], TensorVariable]


@dataclass(frozen=True)
class LowRankGaussian:
    """`mean + sum(z[k] * loadings[k]) + spread * w`, with standard normal `z` and `w`.

    `spread` and each of `loadings` are shaped like `mean`. Their shapes are static.
    """

    mean: TensorVariable
    loadings: TensorVariable
    spread: TensorVariable

    @classmethod
    def independent(cls, mean: TensorVariable, spread: TensorVariable) -> "LowRankGaussian":
        return cls(mean, pt.constant(np.empty((0, *mean.type.shape))), spread)

    @classmethod
    def affine(cls, function: TensorFunction, n: int) -> "LowRankGaussian":
        """The distribution of an affine `function` of `n` standard normal variables.

        Its matrix is found by columns or by rows, whichever are fewer.
        """
        z = pt.tensor(dtype="float64", shape=(n,))
        value = with_static_shape(function(z))
        shape, size = value.type.shape, int(np.prod(value.type.shape))
        if n <= size:
            values = vectorize_graph(value, {z: pt.constant(np.eye(n + 1, n))})
            values = pt.broadcast_to(values, (n + 1, *shape))  # in case it ignores `z`
            mean, loadings = values[-1], values[:-1] - values[-1]
        else:
            seed, seeds = value.type(), pt.constant(np.eye(size).reshape(size, *shape))
            row = pytensor.grad(None, z, known_grads={value: seed}, disconnected_inputs="ignore")
            mean, rows = vectorize_graph([value, row], {z: pt.zeros(n, "float64"), seed: seeds})
            loadings = pt.broadcast_to(rows, (size, n)).T.reshape((n, *shape))
        return cls(mean, pt.specify_shape(loadings, (n, *shape)), pt.zeros_like(mean))

    @property
    def rank(self) -> int:
        return self.loadings.type.shape[0]

    @property
    def size(self) -> int:
        return int(np.prod(self.mean.type.shape))

    def at(self, normals: TensorVariable) -> TensorVariable:
        """The value for `rank + size` standard normal variables."""
        z = pt.shape_padright(normals[: self.rank], self.mean.ndim)
        w = normals[self.rank :].reshape(self.mean.type.shape)
        return self.mean + (z * self.loadings).sum(axis=0) + self.spread * w

    def row(self, index: int) -> "LowRankGaussian":
        return LowRankGaussian(self.mean[index], self.loadings[:, index], self.spread[index])

    def mapped(self, function: TensorFunction) -> "LowRankGaussian":
        """The distribution of `function` of this variable, linearised about the mean."""
        mean, push = _linearise(function, self.mean)
        if _keeps_entries_apart(function, self.mean.type.shape):
            return LowRankGaussian(mean, push(self.loadings), push(self.spread[None])[0])
        return LowRankGaussian(mean, push(self._square_root()), pt.zeros_like(mean))

    def log_terms(self, data: TensorVariable, sigma: TensorVariable) -> TensorVariable:
        """The log-density of each entry of `data` given those before it; 0 where it is NaN.

        The data are this variable plus independent noise of standard deviation `sigma`. A NaN in
        the distribution gives -inf.
        """
        require_room(min(self.rank, self.size) ** 2)
        variances = pt.switch(pt.isnan(data), 1, sigma) ** 2
        variances = variances.ravel() + self.spread.ravel() ** 2
        flat_data, mean = pt.specify_shape(data.ravel(), self.size), self.mean.ravel()
        loadings = self.loadings
        if loadings.ndim != 2:
            loadings = loadings.reshape((self.rank, self.size))
        if self.rank <= max(MAX_FILTERED_RANK, self.size // MIN_DATA_PER_RANK):
            terms = SequentialLogp()(flat_data, mean, variances, loadings)
        else:
            terms = _dense_log_terms(flat_data, mean, variances, loadings)
        return terms if data.ndim == 1 else terms.reshape(data.shape)

    def draw_given(
        self, data: TensorVariable, sigma: TensorVariable, measure: TensorFunction
    ) -> TensorVariable:
        """A draw of this variable, given `data`: its `measure`, plus noise of size `sigma`.

        By Matheron's rule, for `y = mean + z @ G + sigma * e` with `z` and `e` from their priors,
        `z + G @ inv(G.T @ G + sigma**2) @ (data - y)` is a draw from the posterior of `z`.
        """
        mean, push = _linearise(measure, self.mean)
        n_normals, present = self.rank + self.size, ~pt.isnan(data.ravel())
        G = pt.switch(present, push(self._square_root()).reshape((n_normals, -1)), 0)
        sigma = pt.switch(present, pt.broadcast_to(sigma, data.shape).ravel(), 1)
        z = pm.Normal.dist(size=n_normals).astype("float64")
        y = mean.ravel() + z @ G + sigma * pm.Normal.dist(size=sigma.shape)
        misfit = pt.switch(present, data.ravel() - y, 0)
        return self.at(z + G @ pt.linalg.solve(_covariance(G, sigma**2), misfit, assume_a="pos"))

    def _square_root(self) -> TensorVariable:
        """The loadings, followed by one more for each entry's spread."""
        require_room(self.size * (self.size + self.rank))
        units = np.eye(self.size).reshape(self.size, *self.mean.type.shape)
        return pt.concatenate([self.loadings, units * self.spread])


def require_room(entries: int) -> None:
    if entries > MAX_COVARIANCE_ENTRIES:
        raise ValueError(
            f"This error model needs a matrix of {entries:,} entries, but the limit is "
            f"{MAX_COVARIANCE_ENTRIES:,}. Observe fewer outputs, or use RandomSolution."
        )


def with_static_shape(tensor: TensorVariable) -> TensorVariable:
    shape = current_shape(tensor)
    if shape is None:
        raise ValueError(
            "The outputs' shape depends on an input with no value, but the error model needs it. "
            "Declare it with pt.specify_shape."
        )
    return pt.specify_shape(tensor, shape)


def _covariance(loadings: TensorVariable, variances: TensorVariable) -> TensorVariable:
    return loadings.T @ loadings + pt.diag(variances)


def _dense_log_terms(
    data: TensorVariable, mean: TensorVariable, variances: TensorVariable, loadings: TensorVariable
) -> TensorVariable:
    """What `SequentialLogp` computes, from the Cholesky factor of the whole covariance."""
    present = ~pt.isnan(data)
    covariance = _covariance(pt.switch(present, loadings, 0), pt.switch(present, variances, 1))
    root, residuals = pt.linalg.cholesky(covariance), pt.switch(present, data - mean, 0)
    whitened = pt.linalg.solve_triangular(root, residuals, lower=True, check_finite=False)
    terms = -(whitened**2 + np.log(2 * np.pi)) / 2 - pt.log(pt.diag(root))
    return pt.switch(present, pt.switch(pt.isnan(terms), -np.inf, terms), 0)


def _linearise(function: TensorFunction, at: TensorVariable) -> tuple[TensorVariable, Any]:
    """The value of `function`, and the map of a stack of directions by its derivative."""
    at = at.copy()  # `function` may also use what `at` is made of, and that must not vary
    value = with_static_shape(function(at))
    # The pullback is linear in its seed, and its own pullback is the derivative.
    seed, direction = value.type(), at.type()
    pulled = pytensor.grad(None, at, known_grads={value: seed})
    slope = pytensor.grad(None, seed, known_grads={pulled: direction})

    def push(directions: TensorVariable) -> TensorVariable:
        slopes = vectorize_graph(slope, {seed: pt.zeros_like(value), direction: directions})
        return pt.specify_shape(slopes, (directions.type.shape[0], *value.type.shape))

    return value, push


def _keeps_entries_apart(function: TensorFunction, shape: tuple[int, ...]) -> bool:
    """Whether `function` only picks and transforms single entries, each at most once.

    Independent errors then stay independent, and no dense covariance is needed. The Jacobian is
    tried at points of several sizes and signs, since a maximum or a choice may hide an entry at
    one. For each bit of a column's number, it is multiplied by the columns that have it and by the
    rest: a row with two columns responds to both, for some bit.
    """
    size, rng = int(np.prod(shape)), np.random.default_rng(0)
    bits = np.arange(size) >> np.arange(size.bit_length())[:, None] & 1
    directions = np.concatenate([bits, 1 - bits]) * rng.uniform(1, 2, size)
    points = np.array([rng.uniform(*ends, shape) for ends in _TRIED_RANGES])
    at = pt.tensor(dtype="float64", shape=shape)
    value, push = _linearise(function, at)
    found = pt.concatenate([value[None], push(pt.constant(directions.reshape(-1, *shape)))])
    found = vectorize_graph(found, {at: pt.constant(points)})
    # A weight may be 0 where sampling starts, and nowhere else.
    random = [x for x in random_variables(found) if x.dtype.startswith("float")]
    with np.errstate(all="ignore"):
        tried = current_value(replaced(found, {x: x + rng.uniform(0.1, 0.2) for x in random}))
    if tried is None:
        return False
    values, slopes = np.split(tried.reshape(len(points), 1 + len(directions), -1), [1], axis=1)
    with_bit, without = np.split((np.isfinite(slopes) & (slopes != 0)).any(axis=0), 2)
    is_flat = ~(with_bit | without).any(axis=0)
    columns = (2 ** np.arange(len(bits)) @ with_bit)[~is_flat]
    # A row that is flat wherever it was tried, but not constant, has its slopes elsewhere.
    is_unseen = is_flat & (values != values[0]).any(axis=(0, 1))
    return not ((with_bit & without).any() or is_unseen.any() or len(set(columns)) < len(columns))
