"""`PDE` under solver noise, `check_solver` and `pmp.sample`, against closed forms."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest

import pymc_probnum as pmp
from benchmarks import pde_coverage
from benchmarks.equations import box
from tests.fem.test_fits import QUIET, moments

pytestmark = pytest.mark.slow
X, SIGMA = np.array([0.1, 0.35, 0.6, 0.9]), 0.005


@pytest.mark.parametrize("name", pde_coverage.CASES)
def test_the_default_noise_covers_where_the_plain_fit_does_not(name):
    (plainly, _, _), (covers, sd, error) = pde_coverage.fits(name, 0.001)
    assert plainly < 0.5 and covers >= 0.9 and sd < 2 * error


def exact(b):
    """`-(exp(b u) u')' = 8`, by Kirchhoff's transform."""
    return np.log1p(4 * b[..., None] * X * (1 - X)) / b[..., None]


@pytest.mark.parametrize("use", ["sample", "InflatedNormal", "RandomSolution"])
def test_each_use_corrects_a_coarse_mesh(use):
    data = exact(np.array(2.0)) + SIGMA * np.random.default_rng(0).normal(size=len(X))
    b = np.linspace(1.6, 2.4, 401)
    (mean,), (sd,) = moments(-((b - 1) ** 2 + (((exact(b) - data) / SIGMA) ** 2).sum(-1)) / 2, [b])
    with pm.Model():
        b = pm.Normal("b", 1, 1)
        wall = pmp.PDE(box(1, 6), flux=lambda p: pt.exp(b * p.u) * p.grad, source=8, points=X)
        if use == "InflatedNormal":
            pmp.InflatedNormal("y", wall, sigma=SIGMA, observed=data)
        else:
            u = wall.solve() if use == "sample" else pmp.RandomSolution("u", wall)
            pm.Normal("y", u, SIGMA, observed=data)
        fit = pm.sample(500, **QUIET)
        assert pmp.check_solver(fit).reliable == (use != "sample")
        if use == "sample":
            fit = pmp.sample(1000, **QUIET)
            assert fit.attrs["reliable"]
    draws = fit.posterior["b"].values
    assert abs(draws.mean() - mean) < (0.2 * sd if use == "sample" else draws.std())
    assert 0.8 * sd < draws.std() < (1.2 if use == "sample" else 3) * sd
