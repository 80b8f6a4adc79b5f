"""Each row's own values in `observe`, and a `sigma` that follows the prediction."""

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import pytest
import skfem
from scipy import stats

import pymc_probnum as pmp
from pymc_probnum.model_graph.swap import without_inflation
from tests.fits import fit_of
from tests.support import PYTHON, assert_gradient_matches_differences, value

# Two subjects, interleaved. A linear system under additive noise is exactly Gaussian.
A, Y0, STEP, SCALE = np.array([[1.2, 0], [-1.2, 0.3]]), np.array([[4.0, 0], [6, 0]]), 0.25, 0.7
TIMES, SUBJECT = np.array([0.5, 0.25, 1, 1, 2, 1.5, 3]), np.array([0, 1, 0, 1, 0, 1, 0])
ENDPOINT, VOLUME = np.array([1, 0, 0, 1, 1, 1, 1]), np.array([2.0, 3.5])
DATA = np.array([0.9, 1.2, 0.7, np.nan, 1.2, 0.8, 0.8])
SEEN, NOISE = np.flatnonzero(~np.isnan(DATA)), pmp.AdditiveNoise(SCALE)


def batch(y0=Y0, times=TIMES, subject=SUBJECT, method=None):
    method = method or pmp.ImplicitEuler(STEP)
    return pmp.ODE.batch(lambda t, z: -pt.dot(A, z), y0, times, subject=subject, method=method)


def concentration(z, v, e):
    return z[e] / v


def combined(mu):
    return (0.05**2 + (0.1 * mu) ** 2) ** 0.5


def dense(times=TIMES, subject=SUBJECT, endpoint=ENDPOINT):
    """The mean and covariance of what is measured, before measurement noise."""
    step, nodes = np.linalg.inv(np.eye(2) + STEP * A), np.round(times / STEP).astype(int)
    rows, power = np.eye(2)[endpoint] / VOLUME[subject, None], np.linalg.matrix_power
    mean = [row @ power(step, n) @ Y0[s] for row, n, s in zip(rows, nodes, subject, strict=True)]
    root = np.block(
        [
            [row @ power(step, abs(n - k)) * (k <= n) for k in range(1, 17)]
            for row, n in zip(rows, nodes, strict=True)
        ]
    )
    return np.array(mean), SCALE**2 * STEP**3 * root @ root.T * (subject[:, None] == subject)


def sigmas_in_order_of_time():
    """`combined` of each datum's mean given the earlier ones."""
    (mean, cov), sigmas, earlier = dense(), np.zeros(len(TIMES)), []
    for i in SEEN[np.argsort(TIMES[SEEN])]:
        noisy = cov[np.ix_(earlier, earlier)] + np.diag(sigmas[earlier] ** 2)
        shift = cov[i, earlier] @ np.linalg.solve(noisy, (DATA - mean)[earlier])
        sigmas[i], earlier = combined(mean[i] + shift), [*earlier, i]
    return sigmas


def dense_logp(sigmas, kept=SEEN):
    mean, cov = dense()
    cov = (cov + np.diag(np.broadcast_to(sigmas, mean.shape) ** 2))[np.ix_(kept, kept)]
    return stats.multivariate_normal.logpdf(DATA[kept], mean[kept], cov)


def population(sigma=combined):
    with pm.Model() as model:
        volume = pm.LogNormal("volume", 1, 0.5, shape=2)
        times, subject = pm.Data("times", TIMES), pm.Data("subject", SUBJECT)
        pmp.InflatedNormal(
            "y",
            batch(times=times, subject=subject),
            sigma=sigma,
            noise=NOISE,
            observe=concentration,
            per_row=(volume[subject], pm.Data("endpoint", ENDPOINT)),
            observed=DATA,
        )
    return model


@pytest.fixture(scope="module")
def model():
    return population()


def likelihood(forward=None, coords=None, **options):
    options = {"sigma": 0.1, "noise": NOISE, "observed": DATA} | options
    with pm.Model(coords=coords) as model:
        pmp.InflatedNormal("y", forward or batch(), **options)
    return value(model.logp())


def test_every_spelling_gives_the_exact_gaussian_density():
    volume, labels = VOLUME[SUBJECT], list("abcdefg")
    table = pd.DataFrame({"id": labels, "e": ENDPOINT, "v": volume}, index=labels)
    weights = np.eye(2)[ENDPOINT] / volume[:, None]
    for observe, per_row in [
        (concentration, (volume, ENDPOINT)),
        (concentration, [list(volume), list(ENDPOINT)]),
        (concentration, table),
        (lambda z, v, is_late: pt.switch(is_late, z[1], z[0]) / v, (volume, ENDPOINT == 1)),
        (lambda z, v, e: pt.switch(e == 0, z[0], (e != 0) * z[1]) / v, (volume, 1.0 * ENDPOINT)),
        (lambda z, w: (w * z).sum(), weights),
    ]:
        options = {"observe": observe, "per_row": per_row, "coords": {"row": labels}, "dims": "row"}
        assert likelihood(**options) == pytest.approx(dense_logp(0.1), rel=1e-10)


@pytest.mark.parametrize(
    "observe",
    [
        lambda z: z[ENDPOINT] / VOLUME[SUBJECT],
        lambda y: pt.where(ENDPOINT, y[..., 1], y[..., 0]) / VOLUME[SUBJECT],
        lambda y: y[np.arange(len(TIMES)), ENDPOINT] / VOLUME[SUBJECT],
        lambda y: (y * np.eye(2)[ENDPOINT]).sum(axis=1) / VOLUME[SUBJECT],
    ],
)
def test_a_function_may_close_over_the_rows_values(observe):
    assert likelihood(observe=observe, observed=list(DATA)) == pytest.approx(dense_logp(0.1))


def test_what_is_closed_over_may_be_random_and_may_change():
    with pm.Model() as closed:
        volume, subject = pm.LogNormal("volume", 1, 0.5, shape=2), pm.Data("subject", SUBJECT[:4])
        endpoint, times = pm.Data("endpoint", ENDPOINT[:4]), pm.Data("times", TIMES[:4])
        y = pmp.InflatedNormal(
            "y",
            batch(times=times, subject=subject),
            observe=lambda z: z[endpoint] / volume[subject],
            sigma=lambda mu: combined(mu) + 0 * endpoint,
            noise=NOISE,
            observed=pm.Data("data", np.ones(4)),
        )
        pm.set_data({"times": TIMES, "subject": SUBJECT, "endpoint": ENDPOINT})
    logp = pm.logp(y, DATA, warn_rvs=False).eval({closed["volume"]: VOLUME}, mode=PYTHON)
    assert logp.sum() == pytest.approx(dense_logp(sigmas_in_order_of_time()))


def test_labelled_values_are_aligned_with_the_times():
    times = np.array([0.5, 1, 2])
    ode = pmp.ODE(lambda t, z: -pt.dot(A, z), Y0[0], times, method=pmp.Euler(STEP))
    options = {"observe": lambda z, e: z[e], "observed": [2, 1.5, 2], "dims": "time"}
    plain, labelled = (
        likelihood(ode, {"time": times}, per_row=e, **options)
        for e in ([0, 1, 1], pd.Series([1, 1, 0], index=times[::-1]))
    )
    assert labelled == plain


def test_sigma_follows_the_prediction_from_earlier_data(model):
    logp = model.compile_logp([model["y"]], mode=PYTHON)({"volume_log__": np.log(VOLUME)})
    assert logp == pytest.approx(dense_logp(sigmas_in_order_of_time()), rel=1e-10)


def test_gradient_matches_differences():
    def logp(x):
        inflated = pmp.InflatedNormal.dist(
            batch(x[0] * Y0, TIMES + 0.03, method=pmp.Euler(STEP)),
            sigma=lambda mu, b: pt.sqrt(x[3] ** 2 + (b * mu) ** 2),
            observe=concentration,
            per_row={"v": x[1:3][SUBJECT], "e": ENDPOINT, "b": x[4:][ENDPOINT]},
        )
        return pm.logp(inflated, DATA)

    assert_gradient_matches_differences(logp, [1.1, *VOLUME, 0.05, 0.1, 0.2])


def test_pointwise_densities_leave_one_entry_out(model):
    terms = pmp.compute_log_likelihood(fit_of(volume=[VOLUME]), model, mode=PYTHON).log_likelihood
    sigmas = sigmas_in_order_of_time()
    expected = [dense_logp(sigmas) - dense_logp(sigmas, SEEN[i != SEEN]) for i in SEEN]
    np.testing.assert_allclose(terms["y"][0, 0], expected, rtol=1e-9)


def test_draws_have_the_moments_of_proportional_error():
    fixed = pmp.InflatedNormal.dist(
        batch(),
        sigma=lambda mu: 0.3 * mu,
        noise=NOISE,
        observe=concentration,
        per_row=(VOLUME[SUBJECT], ENDPOINT),
        size=4000,
    )
    draws, (mean, cov) = pm.draw(fixed, random_seed=0, mode=PYTHON), dense()
    np.testing.assert_allclose(draws.mean(0), mean, atol=0.02)
    np.testing.assert_allclose(draws.var(0), np.diag(cov) * 1.09 + 0.09 * mean**2, rtol=0.08)


def test_predictions_at_new_rows_take_those_rows_values(model):
    times, subject, endpoint, n = np.array([0.75, 4]), np.array([1, 0]), np.array([0, 1]), 600
    idata, options = fit_of(volume=[VOLUME] * n), {"times": (times, subject), "mode": PYTHON}
    per_row = (model["volume"][subject], endpoint)
    drawn = pmp.sample_solution(idata, model, per_row=per_row, random_seed=0, **options)
    mean, cov = dense(np.r_[TIMES, times], np.r_[SUBJECT, subject], np.r_[ENDPOINT, endpoint])
    noisy = cov[np.ix_(SEEN, SEEN)] + np.diag(sigmas_in_order_of_time()[SEEN] ** 2)
    gain = np.linalg.solve(noisy, cov[SEEN, -2:]).T
    expected = pmp.Gaussian(
        mean[-2:] + gain @ (DATA[SEEN] - mean[SEEN]), cov[-2:, -2:] - gain @ cov[SEEN, -2:]
    )
    measured = drawn.solution["y"].values[0][:, [0, 1], endpoint] / VOLUME[subject]
    assert pmp.kl_divergence(measured, expected) < 10 / n  # sampling error alone gives 2.5 / n
    errors = (drawn.predictions["y"].values[0] - measured) / combined(measured)
    assert errors.std() == pytest.approx(1, abs=0.06)
    without = pmp.sample_solution(fit_of(volume=[VOLUME]), model, **options)
    assert list(without.children) == ["solution"]


def test_new_data_bring_their_own_values():
    model, order = population(), [6, 2, 0]
    new = {"times": TIMES[order], "subject": SUBJECT[order], "endpoint": ENDPOINT[order]}
    pm.set_data(new, model)
    terms = pm.logp(model["y"], DATA[order], warn_rvs=False)
    fresh = likelihood(
        batch(times=new["times"], subject=new["subject"]),
        sigma=combined,
        observe=concentration,
        per_row=(VOLUME[new["subject"]], new["endpoint"]),
        observed=DATA[order],
    )
    assert terms.eval({model["volume"]: VOLUME}, mode=PYTHON).sum() == pytest.approx(fresh)


def test_without_solver_noise_it_is_a_plain_normal_about_the_solution(model):
    plain = without_inflation([model["y"]], model.free_RVs)[0]
    logp = pm.logp(plain, DATA, warn_rvs=False).eval({model["volume"]: VOLUME}, mode=PYTHON)
    mean, _ = dense()
    assert logp == pytest.approx(np.nansum(stats.norm.logpdf(DATA, mean, combined(mean))))


def simulator():
    def run(n):
        return pt.as_tensor([[(1 - k * t / n) ** n for k in (0.1, 0.2)] for t in TIMES])

    return pmp.Simulator(run, order=1, resolution=10**7)


def rod():
    basis = skfem.Basis(skfem.MeshLine(np.linspace(0, 1, 65)), skfem.ElementLineP2())
    return pmp.Diffusion(basis, source=8.0, points=TIMES / 4)


def heated_rod():
    basis = skfem.Basis(skfem.MeshLine(np.linspace(0, 1, 17)), skfem.ElementLineP2())
    options = {"points": [0.25, 0.5], "method": pmp.ImplicitMidpoint(0.0125)}
    return pmp.Heat(basis, initial=0.0, times=TIMES / 10, source=8.0, **options)


@pytest.mark.parametrize("build", [lambda: batch(method=pmp.RK4(0.02)), simulator, rod, heated_rod])
def test_a_fine_discretisation_gives_the_plain_normal_model(build):
    forward, gain = build(), VOLUME[SUBJECT]
    solution = value(forward.solve())
    mean = (solution if solution.ndim == 1 else solution[np.arange(7), ENDPOINT]) / gain
    data, share = DATA * 0 + 1.1 * mean, np.array([0.1, 0.2])[ENDPOINT]
    logp = likelihood(
        forward,
        noise=pmp.LocalErrorNoise(),
        observe=concentration if solution.ndim == 2 else lambda u, v: u / v,
        sigma=lambda mu, b: b * mu,
        per_row={"v": gain, "e": ENDPOINT, "b": share},
        observed=data,
    )
    assert logp == pytest.approx(np.nansum(stats.norm.logpdf(data, mean, share * mean)), abs=0.2)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"observe": lambda z: (z[1] / VOLUME[SUBJECT]).cumsum(), "per_row": None}, "per_row=vol"),
        ({"observe": lambda y: y[:, 1] / y[0, 0], "per_row": None}, "one row at a time"),
        ({"sigma": lambda mu: VOLUME * mu}, "`sigma` failed(.|\n)*per_row=volume"),
        ({"per_row": None}, r"takes \['v', 'e'\] after `z`"),
        ({"sigma": lambda mu, e: mu}, "holds 2 values"),
        ({"per_row": {"volume": VOLUME[SUBJECT], "e": ENDPOINT}}, r"only \['volume', 'e'\]"),
        ({"observe": lambda z: z[1]}, "neither `observe` nor `sigma`"),
        ({"per_row": (VOLUME, ENDPOINT)}, r"volume\[subject\]"),
        ({"per_row": (VOLUME[SUBJECT], ENDPOINT + 1)}, "counts from 0"),
        ({"per_row": (DATA, ENDPOINT)}, "has a gap"),
        ({"per_row": (VOLUME[SUBJECT], list("abababa"))}, "factorize"),
        ({"forward": batch(times=TIMES - 0.5 * (SUBJECT == 0)), "sigma": lambda mu: mu}, r"at \[0"),
    ],
)
def test_misuse_names_the_right_spelling(change, message):
    options = {"observe": concentration, "per_row": (VOLUME[SUBJECT], ENDPOINT)}
    with pytest.raises((TypeError, ValueError), match=message):
        likelihood(**options | change)
