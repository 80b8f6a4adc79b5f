"""Whole studies, against the posteriors of closed forms."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest
import skfem
from scipy.special import exp1

import pymc_probnum as pmp
from tests.fem.helpers import unit_basis
from tests.fem.test_studies import DATA

pytestmark = pytest.mark.slow
QUIET = {"chains": 2, "cores": 1, "progressbar": False, "random_seed": 0}


def moments(log_density, axes):
    """The mean and sd along each axis of a grid that holds the whole posterior."""
    weights = np.exp(log_density - log_density.max())
    weights /= weights.sum()
    for axis in range(weights.ndim):
        assert weights.take([0, -1], axis).sum() < 1e-4
    means = np.array([(weights * x).sum() for x in axes])
    return means, np.sqrt([(weights * x**2).sum() for x in axes] - means**2)


def test_oude_korendijk_gives_the_posterior_of_theis_formula():
    if not (path := DATA / "oude_korendijk" / "data.csv").exists():
        pytest.skip(f"The pumping test's data are not at {path}.")
    r, minutes, drawdown = pd.read_csv(path).to_numpy().T
    days, rate = minutes / 1440, 788
    radii = np.r_[0, np.geomspace(1, 20_000, 24)]
    nodes = np.r_[0, np.geomspace(days.min() / 4, days.max(), 60)]
    with pm.Model():
        log_t, log_s = pm.Normal("log_t", 6, 1), pm.Normal("log_s", -9, 1)
        aquifer = pmp.Heat(
            skfem.Basis(skfem.MeshLine(radii), skfem.ElementLineP1()),
            axisymmetric=True,
            coefficient=pm.math.exp(log_t),
            capacity=pm.math.exp(log_s),
            point_sources=(0, rate),
            initial=0,
            times=days,
            points=[30, 90],
            method=pmp.ImplicitEuler(grid=nodes),
        )
        predicted = aquifer.solve()[np.arange(len(r)), (r == 90).astype(int)]
        pm.Normal("y", predicted, pm.HalfNormal("sigma", 0.1), observed=drawdown)
        fit = pmp.sample(2000, **QUIET)

    ranges = (5.95, 6.35), (-9.3, -8), (0.03, 0.09)
    a, b, sigma = axes = np.meshgrid(*(np.linspace(*x, 81) for x in ranges), sparse=True)
    t, s = np.exp(a)[..., None], np.exp(b)[..., None]
    squares = ((rate / (4 * np.pi * t) * exp1(r**2 * s / (4 * t * days)) - drawdown) ** 2).sum(-1)
    prior = (a - 6) ** 2 + (b + 9) ** 2 + (sigma / 0.1) ** 2
    means, sds = moments(-(prior + squares / sigma**2) / 2 - len(r) * np.log(sigma), axes)
    draws = np.array([fit.posterior[name].values.ravel() for name in ("log_t", "log_s", "sigma")])
    shifts, widths = (draws.mean(axis=1) - means) / sds, draws.std(axis=1) / sds
    print(f"shifts {shifts}, widths {widths}. {fit.attrs['verdict']}")
    assert aquifer.grid.steps <= 100
    assert fit.attrs["reliable"]
    assert np.abs(shifts).max() < 0.2
    np.testing.assert_allclose(widths, 1, atol=0.1)


def green(x, y, sensors, terms=200):
    """Of the unit square, at sensors that are not level with the source."""
    k = np.pi * np.arange(1, terms)[:, None, None, None]
    x, y = x[..., None], y[..., None]
    low, high = np.minimum(y, sensors[1]), np.maximum(y, sensors[1])
    across = np.exp(k * (low - high)) * np.expm1(-2 * k * low) * np.expm1(2 * k * (high - 1))
    return (np.sin(k * x) * np.sin(k * sensors[0]) * across / -np.expm1(-2 * k) / k).sum(axis=0)


@pytest.mark.parametrize("use", ["sample", "inflated"])
def test_nuts_locates_a_source(use):
    sensors = np.array([[0.15, 0.5, 0.85, 0.2, 0.55, 0.8], [0.2, 0.15, 0.25, 0.8, 0.85, 0.75]])
    exact = green(np.array([[0.39]]), np.array([[0.52]]), sensors)[0, 0]
    data = exact + 0.002 * np.random.default_rng(0).normal(size=6)
    with pm.Model():
        where = pm.Uniform("where", 0, 1, shape=2)
        leak = pmp.Diffusion(unit_basis("TriP1", 8), point_sources=(where, 1), points=sensors)
        if use == "sample":
            pm.Normal("y", leak.solve(), 0.002, observed=data)
        else:
            pmp.InflatedNormal("y", leak, sigma=0.002, observed=data)
        fit = pmp.sample(1000, **QUIET)

    axes = np.meshgrid(np.linspace(0.29, 0.49, 51), np.linspace(0.45, 0.59, 51))
    means, sds = moments(-(((green(*axes, sensors) - data) / 0.002) ** 2).sum(-1) / 2, axes)
    draws = fit.posterior["where"].values.reshape(-1, 2)
    shifts, widths = (draws.mean(axis=0) - means) / sds, draws.std(axis=0) / sds
    print(f"shifts {shifts}, widths {widths}. {fit.attrs['verdict']}")
    assert fit.attrs["reliable"]
    assert not fit.sample_stats["diverging"].any()
    # Only pmp.sample promises the exact posterior. An inflated one must hold its bulk.
    assert np.abs(shifts).max() < (0.2 if use == "sample" else 0.5)
    np.testing.assert_allclose(widths, 1, atol=0.2)
