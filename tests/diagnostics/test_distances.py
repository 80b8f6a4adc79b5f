import numpy as np
import pytest
from scipy import integrate, stats

import pymc_probnum as pmp
from tests.fits import fit_of

P = stats.multivariate_normal([0, 0.5], [[1, 0.4], [0.4, 0.6]])
Q = stats.multivariate_normal([0.7, 0], [[1.5, -0.2], [-0.2, 1]])


def by_quadrature(p, q, low, high):
    overlap = integrate.quad(lambda x: np.sqrt(p.pdf(x) * q.pdf(x)), low, high, limit=200)[0]
    kl = integrate.quad(lambda x: p.pdf(x) * np.log(p.pdf(x) / q.pdf(x)), low, high, limit=200)[0]
    return np.sqrt(1 - overlap), kl


def both(p, q, **options):
    return pmp.hellinger(p, q, **options), pmp.kl_divergence(p, q, **options)


def test_gaussians_match_quadrature():
    p, q = stats.norm(1, 0.5), stats.norm(-0.2, 2)
    assert both(p, q) == pytest.approx(by_quadrature(p, q, -12, 12), rel=1e-8)


def test_grids_match_gaussians_whatever_their_normalisation():
    points = np.stack(np.meshgrid(*[np.linspace(-9, 9, 121)] * 2), axis=-1)
    grids = pmp.GridDensity(P.logpdf(points) - 5e3), pmp.GridDensity(Q.logpdf(points) + 7)
    assert both(*grids) == pytest.approx(both(P, Q), rel=1e-8)


def test_an_uneven_grid_takes_weights():
    p, q, (x, weights) = stats.norm(), stats.norm(1, 1.2), np.polynomial.legendre.leggauss(200)
    grids = [pmp.GridDensity(d.logpdf(12 * x), weights) for d in (p, q)]
    assert both(*grids) == pytest.approx(both(p, q), rel=1e-8)


@pytest.mark.parametrize("gaussian", [True, False])
def test_fits_match_their_distributions(gaussian):
    p, q = (fit_of(x=d.rvs(4000, random_state=i)) for i, d in enumerate((P, Q)))
    assert both(p, q, gaussian=gaussian) == pytest.approx(both(P, Q), rel=0.12)


def test_fits_are_compared_by_their_labels():
    fit = fit_of(x=P.rvs(100, random_state=0)).posterior.dataset.assign_coords(x_dim_0=["s", "n"])
    assert pmp.hellinger(fit, fit.sortby("x_dim_0")) == pytest.approx(0, abs=1e-7)


def test_the_order_of_labels_and_dims_changes_nothing():
    draws = np.random.default_rng(0).normal([[0, 5], [10, 20]], size=(100, 2, 2))
    fit = fit_of(x=draws).posterior.dataset.assign_coords(x_dim_0=["s", "n"])
    other = fit.sortby("x_dim_0").transpose(..., "x_dim_0")
    assert pmp.hellinger(fit, other) == pytest.approx(0, abs=1e-7)
    assert pmp.hellinger(fit["x"], other["x"]) == pytest.approx(0, abs=1e-7)


def test_density_estimates_see_what_moments_do_not():
    rng = np.random.default_rng(0)
    two_modes = rng.choice([-1, 1], 4000) + rng.normal(0, 0.2, 4000)
    one_mode = rng.normal(0, two_modes.std(), 4000)
    assert pmp.hellinger(two_modes, one_mode) < 0.03
    assert pmp.hellinger(two_modes, one_mode, gaussian=False) > 0.3


def test_tiny_distances_keep_their_digits():
    assert both(stats.norm(), stats.norm(1e-10)) == pytest.approx((1e-10 / 8**0.5, 5e-21), 1e-9, 0)


def test_misuse_is_named():
    with pytest.raises(ValueError, match="dimensions"):
        pmp.hellinger(P, stats.norm())
    with pytest.raises(ValueError, match="same grid"):
        pmp.hellinger(pmp.GridDensity(np.zeros(3)), P)
    with pytest.raises(ValueError, match="singular"):
        pmp.hellinger(np.ones((10, 2)), P)
