"""Wells and a disc, where quadratic elements on the same mesh keep much of the error.

Both have closed forms, and are linear in the parameter `x`, whose true value is 1.
"""

import numpy as np
import pymc as pm
import pytest
import skfem

import pymc_probnum as pmp
from pymc_probnum.model_graph.log_density import BatchedDensity

from .support import as_fit, grid_draws

NODES = np.linspace(0, 1, 17)
BASIS = skfem.Basis(skfem.MeshTri.init_tensor(NODES, NODES), skfem.ElementTriP1())
CENTRE = np.array([[0.48], [0.53]])
RADIUS, CONTRAST = 0.23, 0.01


def ring(distance):
    angles = np.arange(6) + 0.3
    return CENTRE + distance * np.array([np.cos(angles), np.sin(angles)])


def well(x):
    def head(p):
        return -np.log(np.linalg.norm(p - CENTRE, axis=0)) / (2 * np.pi)

    terms = {"dirichlet": lambda p: x * head(p), "point_sources": (CENTRE, x[None])}
    return pmp.Diffusion(BASIS, points=ring(0.005), **terms), head(ring(0.005))


def disc(x):
    def head(p):
        dipole = (1 - CONTRAST) / (1 + CONTRAST) * RADIUS**2 / ((p - CENTRE) ** 2).sum(axis=0)
        return (p[0] - CENTRE[0]) * (1 + dipole)

    def conductivity(p):
        return np.where(np.linalg.norm(p - CENTRE, axis=0) < RADIUS, CONTRAST, 1)

    terms = {"coefficient": conductivity, "dirichlet": lambda p: x * head(p)}
    return pmp.Diffusion(BASIS, points=ring(0.25), **terms), head(ring(0.25))


NOISES = {
    "plain": None,
    "zero-mean": pmp.LocalErrorNoise(centred=False),
    "default": pmp.LocalErrorNoise(),
}


@pytest.mark.slow
@pytest.mark.parametrize("use", NOISES)
@pytest.mark.parametrize("problem", [well, disc])
def test_the_reference_finds_the_closed_form_and_the_verdict_follows_it(problem, use):
    with pm.Model() as model:
        x = pm.Normal("x", 1, 1)
        forward, data = problem(x)
        sigma = 0.005 * np.sqrt(np.mean(data**2))
        if use == "plain":
            pm.Normal("y", forward.solve(), sigma, observed=data)
        else:
            pmp.InflatedNormal("y", forward, sigma=sigma, noise=NOISES[use], observed=data)
    density, coarse, sd = BatchedDensity(model), np.linspace(0.8, 2.2, 141), 0.005 / np.sqrt(6)
    logp = density({x: coarse})[0]
    held = coarse[logp > logp.max() - 15]
    near = np.linspace(held[0] - 0.02, held[-1] + 0.02, 200)
    grid = np.linspace(near[0], near[-1], 20_000)
    draws = grid_draws(grid, np.interp(grid, near, density({x: near})[0]))
    report = pmp.check_solver(as_fit(x=draws), model, draws=50)
    assert report.table.loc["x", "refined_mean"] == pytest.approx(1, abs=0.5 * sd)
    assert report.reliable == (abs(draws.mean() - 1) + 1.28 * sd < 1.96 * draws.std())
    assert use == "zero-mean" or report.reliable is (use == "default")
