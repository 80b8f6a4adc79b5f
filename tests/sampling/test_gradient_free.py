"""The step that needs no gradient, on densities whose moments are known."""

import arviz as az
import numpy as np
import pymc as pm
from pymc.blocking import DictToArrayBijection

from pymc_probnum.inputs import INTERPRETED
from pymc_probnum.sampling.gradient_free import CrankNicolson


def chain(logp, points, draws, seed=0, tune=500):
    """The draws, and how many moves they took."""
    with pm.Model() as model:
        x = pm.Flat("x", shape=points.shape[1])
    step = CrankNicolson([x], points, model=model, compile_kwargs={"mode": INTERPRETED})
    step.setup_chain(np.random.default_rng(seed), tune, draws)
    point, rows, n_moves = DictToArrayBijection.map({"x": points[0]}), [], []
    for i in range(tune + draws):
        step.tune = i < tune
        point, (stats,) = step.astep(point, lambda x: logp(x.data))
        rows.append(point.data)
        n_moves.append(stats["n_moves"])
    return np.array(rows[tune:]), sum(n_moves[tune:])


def test_a_normal_posterior_is_sampled_cheaply_from_a_start_that_is_too_narrow():
    rng = np.random.default_rng(0)
    root = np.diag(np.logspace(-3, 3, 8)) @ rng.normal(size=(8, 8))
    whiten, points = np.linalg.inv(root), 0.3 * rng.normal(size=(64, 8)) @ root.T
    draws, n_moves = chain(lambda x: -((whiten @ x) ** 2).sum() / 2, points, 3000)
    normals = draws @ whiten.T
    np.testing.assert_allclose(normals.mean(axis=0), 0, atol=0.08)
    np.testing.assert_allclose(np.cov(normals.T), np.eye(8), atol=0.12)
    assert n_moves < 15 * min(az.ess(x[None]) for x in normals.T)


def banana(point):
    x, y = point
    return -(x**2) / 2 - 8 * (y - x**2) ** 2 if x > 0 else np.nan


def test_a_curved_posterior_with_a_wall():
    x, y = chain(banana, np.random.default_rng(0).normal(1, 0.1, (64, 2)), 3000)[0].T
    for values, mean in [(x, np.sqrt(2 / np.pi)), (y, 1), ((y - x**2) ** 2, 1 / 16)]:
        assert abs(values.mean() - mean) < 0.1 * values.std()
