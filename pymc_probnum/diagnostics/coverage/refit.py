"""The posterior of one simulated data set, by Laplace's method or by NUTS."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import nutpie
import pytensor.tensor as pt
from nutpie.compiled_pyfunc import from_pyfunc
from pytensor.graph import Variable
from scipy import stats

from pymc_probnum.forward import unlabelled
from pymc_probnum.inference.laplace import laplace
from pymc_probnum.inference.lbfgs import Density, with_data
from pymc_probnum.model_graph.coordinates import Coordinates
from pymc_probnum.model_graph.evaluate import batched
from pymc_probnum.model_graph.log_density import Terms, compile_gradient, total

type Task = tuple[np.ndarray, list[np.ndarray], int]  # the true vector, the data and a seed

_LAPLACE_DRAWS = 2048


class Refit:
    """Fits data sets, and places the truth in each fit. It holds no model, so it pickles lightly.

    Args:
        coordinates: The variables to fit.
        terms: The log-densities, which read the inputs `data`.
        data: One for each observed variable.
        judged: The variables that are summarised, and that span the joint region.
        prob: The intervals' probability.
        draws: How many NUTS makes, or None for Laplace's method.
        mode: PyTensor's mode for the log-density.
    """

    def __init__(
        self,
        coordinates: Coordinates,
        terms: Terms,
        data: Sequence[Variable],
        judged: Sequence[Variable],
        prob: float,
        draws: int | None,
        mode: Any,
    ) -> None:
        model, self.vector = coordinates.model, coordinates.vector
        logp = total(terms, coordinates.variables + model.observed_RVs + model.potentials)
        self.density = compile_gradient(coordinates, logp, data, mode)
        entries = pt.concatenate([unlabelled(x).ravel() for x in coordinates.of_vector(judged)])
        self.natural = batched(model, [entries], [self.vector], _LAPLACE_DRAWS + 1)
        self.judged, self.prob, self.draws = coordinates.mask(judged), prob, draws

    def each(self, tasks: list[Task]) -> list[dict[str, Any]]:
        return [self(task) for task in tasks]

    @np.errstate(all="ignore")
    def __call__(self, task: Task) -> dict[str, Any]:
        truth, data, seed = task
        density = with_data(self.density, *data)
        fit = laplace(density, truth)
        if self.draws is None or fit.logp == -np.inf:
            draws, converged = fit.x + _normal_points(len(truth)) @ fit.axes.T, fit.converged
            root = fit.axes[self.judged]
            distance = _squared_distances((truth - fit.x)[None, self.judged], root @ root.T)[0]
            level = stats.chi2.cdf(distance, len(root))
        else:
            draws = fit.x + _nuts(density, fit.x, fit.axes, self.draws, seed) @ fit.axes.T
            offsets = (np.vstack([truth, draws]) - draws.mean(0))[:, self.judged]
            distances = _squared_distances(offsets, np.atleast_2d(np.cov(offsets[1:].T)))
            level, converged = np.mean(distances[1:] <= distances[0]), bool(np.ptp(draws, 0).all())
        (values,) = self.natural({self.vector: np.vstack([truth, draws])})
        true, values = values[0], np.sort(values[1:].T)
        tail = min(int(len(draws) * (1 - self.prob) / 2), len(draws) // 2 - 1)
        return {
            "truth": true,
            "mean": values.mean(1),
            "sd": values.std(1),
            "lower": values[:, tail],
            "upper": values[:, -1 - tail],
            "quantile": (values < true[:, None]).mean(1),
            "level": level,
            "converged": converged,
        }


def _squared_distances(offsets: np.ndarray, cov: np.ndarray) -> np.ndarray:
    sd = np.sqrt(np.diag(cov))
    inverse = np.linalg.pinv(np.nan_to_num(cov / np.outer(sd, sd), posinf=0), hermitian=True)
    return ((offsets / sd) @ inverse * (offsets / sd)).sum(1)


@functools.lru_cache(maxsize=1)
def _normal_points(dim: int) -> np.ndarray:
    half = stats.qmc.MultivariateNormalQMC(np.zeros(dim), rng=0).random(_LAPLACE_DRAWS // 2)
    return np.vstack([half, -half])


def _nuts(
    density: Density, mode: np.ndarray, axes: np.ndarray, draws: int, seed: int
) -> np.ndarray:
    """One chain, in coordinates where Laplace's approximation is standard normal."""

    @np.errstate(all="ignore")
    def whitened(position: np.ndarray) -> tuple[float, np.ndarray]:
        logp, gradient = density(mode + axes @ position)
        return logp, gradient @ axes

    compiled = from_pyfunc(
        len(mode),
        lambda: whitened,
        lambda *_: lambda position: {"x": position.copy()},
        [np.dtype(float)],
        [mode.shape],
        ["x"],
        make_initial_point_fn=lambda seed: np.random.default_rng(seed).normal(0, 0.1, len(mode)),
    )
    settings = {"chains": 1, "tune": 200, "save_warmup": False, "progress_bar": False}
    return nutpie.sample(compiled, draws=draws, seed=int(seed), **settings).posterior["x"].values[0]
