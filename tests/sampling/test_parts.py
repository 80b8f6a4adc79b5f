import numpy as np
import pytest
import xarray as xr
from scipy import special, stats

from pymc_probnum.provenance import origin, signed
from pymc_probnum.sampling.learned_model import _factors
from pymc_probnum.sampling.mixture import log_mass
from pymc_probnum.sampling.regression import ErrorRegression, regress


@pytest.mark.parametrize("seed", range(4))
def test_a_quadratic_error_is_learnt_in_any_units(seed):
    rng = np.random.default_rng(seed)
    d, n = rng.integers(1, 6, 2)
    scale, z = 10.0 ** rng.uniform(-5, 5, d), rng.standard_normal((160, d))
    x, cheap = (z + 100) * scale, np.sin(z @ rng.standard_normal((d, n)))
    accurate = (
        cheap + z @ rng.standard_normal((d, n)) + 0.1 * (z @ rng.standard_normal((d, n))) ** 2
    )
    regression, misses = regress(x[:60], cheap[:60], accurate[:60])
    regression = ErrorRegression.zero(d, n).unpacked(regression.packed())
    np.testing.assert_allclose(regression.corrected(x, cheap), accurate, atol=1e-4)
    assert abs(misses).max() < 1e-4


def test_the_misses_are_as_large_as_those_of_new_solves():
    rng = np.random.default_rng(0)
    x = rng.standard_normal((2000, 30))
    accurate = np.tanh(x @ rng.standard_normal((30, 20)) / 6)
    regression, misses = regress(x[:100], 0 * accurate[:100], accurate[:100])
    new = (regression.corrected(x, 0 * accurate) - accurate)[100:]
    assert misses.std() == pytest.approx(new.std(), rel=0.15)


def test_a_relative_error_keeps_a_tiny_solution_positive():
    x = np.random.default_rng(0).standard_normal((200, 2))
    cheap = np.exp(-20 + 5 * x[:, :1])
    regression, _ = regress(x[:30], cheap[:30], 0.7 * cheap[:30])
    np.testing.assert_allclose(regression.corrected(x, cheap), 0.7 * cheap, rtol=1e-5)


@pytest.mark.parametrize("shape", [(5, 30), (200, 3), (60, 60)])
def test_the_noise_has_each_outputs_mean_square(shape):
    misses = np.random.default_rng(0).standard_normal(shape) * np.arange(shape[1])
    loadings, spread = _factors(misses)
    np.testing.assert_allclose((loadings**2).sum(axis=0) + spread**2, (misses**2).mean(axis=0))


def test_a_signature_moves_no_draw_that_matters():
    noise = np.random.default_rng(0).standard_normal((2, 50))
    columns = {"rate": np.exp(noise), "date": 2e9 + 1e-3 * noise, "bounded": noise.clip(max=1)}
    old = xr.Dataset({name: (("chain", "draw"), x) for name, x in columns.items()})
    new = signed(old, columns).drop_attrs()
    assert (origin(old), origin(new[["rate"]])) == ("unknown", "exact")
    xr.testing.assert_allclose(new, old, rtol=1e-12, atol=0)
    assert new["date"].equals(old["date"]) and new["bounded"].max() == 1


def test_the_bridge_finds_a_skewed_modes_mass():
    rng = np.random.default_rng(0)
    points = np.log(stats.gamma(2).rvs((2000, 3), random_state=rng))
    estimate, error = log_mass(points, lambda x: (2 * x - np.exp(x)).sum(axis=1) + 5, rng)
    assert error < 0.02 and estimate == pytest.approx(5 + 3 * special.gammaln(2), abs=3 * error)
