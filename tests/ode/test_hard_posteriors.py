"""Ordinary models whose posteriors a careless solver freezes or cuts off."""

import arviz as az
import numpy as np
import pymc as pm
import pytest

import pymc_probnum as pmp
from tests.support import value


def run_in(baseline, rate, effect):
    def rhs(t, y):
        return [-0.2 * y[0], baseline * rate * (1 - effect * y[0] / (1 + y[0])) - rate * y[1]]

    times = np.r_[10, 50, 90, 100 + np.geomspace(0.2, 24, 12)]
    return pmp.ODE(rhs, [0, baseline], times, jumps=([100], [[5, 0]])).solve()[:, 1]


def hill(ka, n):
    def rhs(t, y):
        c = y[1] / 10
        return [-ka * y[0], ka * y[0] - 0.2 * y[1], 1 - c**n / (2**n + c**n) - y[2]]

    return pmp.ODE(rhs, [0, 0, 1], np.geomspace(0.3, 24, 12), jumps=([0], [[100, 0, 0]])).solve()[
        :, 2
    ]


def daily_cases(beta, gamma):
    def rhs(t, y):
        infections = beta * y[0] * y[1] / 763
        return [-infections, infections - gamma * y[1], infections]

    return pmp.ODE(rhs, [762, 1, 0], np.arange(1, 91), accumulators=[2]).solve()[:, 2]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mean", "truth", "sigma"),
    [(run_in, [9.7, 2.3, 0.7], 0.2), (hill, [1.2, 0.7], 0.03), (daily_cases, [1.7, 0.5], None)],
    ids=["run-in", "Hill", "daily cases"],
)
def test_it_samples_cleanly(mean, truth, sigma):
    rng, exact = np.random.default_rng(0), value(mean(*truth))
    with pm.Model():
        theta = pm.LogNormal("theta", np.log(truth) + 0.2, 0.4)
        predicted = mean(*(theta[i] for i in range(len(truth))))
        if sigma is None:
            counts = rng.negative_binomial(10, 10 / (10 + exact))
            pm.NegativeBinomial("y", mu=predicted, alpha=10, observed=counts)
        else:
            pm.Normal("y", predicted, sigma, observed=rng.normal(exact, sigma))
        idata = pm.sample(2000, chains=4, random_seed=1, quiet=True)
        assert pmp.check_solver(idata).reliable
    draws, r_hat = idata.posterior["theta"], az.rhat(idata)["theta"].max()
    centre, sd = draws.mean(("chain", "draw")).values, draws.std(("chain", "draw")).values
    print(f"R-hat {r_hat:.4f}, means {centre}, sds {sd}")
    assert r_hat < 1.01
    assert not idata.sample_stats["diverging"].any()
    assert (abs(centre - truth) < 3 * sd).all()
