"""ODE posteriors with several modes, each written as its users would write it."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph import graph_replace
from scipy.integrate import solve_ivp

import pymc_probnum as pmp

DATA = Path(__file__).parents[2] / "shared" / "data"
SAMPLING_TIMES = np.array([0.25, 0.5, 1, 2, 3, 4, 6, 8, 12, 24])


def simulate(rhs, y0, times, args, sigma):
    exact = solve_ivp(rhs, (0, times[-1]), y0, t_eval=times, args=args, rtol=1e-9, atol=1e-11)
    return np.random.default_rng(0).normal(exact.y.T, sigma)


def minus_log_likelihood(model, values):
    terms = [pm.logp(rv, model.rvs_to_values[rv]).sum() for rv in model.observed_RVs]
    at = {rv: pt.constant(np.array(values[rv.name])) for rv in model.free_RVs}
    return -float(graph_replace(pt.sum(terms), at).eval(mode="FAST_COMPILE"))


def boehm(data=DATA):
    """STAT5 dimerisation (Boehm et al. 2014), with every parameter between 1e-5 and 1e5."""
    name = "Boehm_JProteomeRes2014"
    table = pd.read_csv(data / "petab/problems" / name / f"measurementData_{name}.tsv", sep="\t")
    measured = table.pivot(index="time", columns="observableId", values="measurement")
    cytoplasm, nucleus, ratio, spec = 1.4, 0.45, 0.693, 0.107

    def rhs(t, y, degradation, exp_hetero, exp_homo, imp_hetero, imp_homo, phos):
        a, b, ab, aa, bb, nuclear_aa, nuclear_ab, nuclear_bb = y
        rate = 1.25e-7 * pt.exp(-degradation * t) * phos
        back = nucleus / cytoplasm
        return [
            -rate * a * (2 * a + b) + back * (2 * exp_homo * nuclear_aa + exp_hetero * nuclear_ab),
            -rate * b * (2 * b + a) + back * (2 * exp_homo * nuclear_bb + exp_hetero * nuclear_ab),
            rate * a * b - imp_hetero * ab,
            rate * a * a - imp_homo * aa,
            rate * b * b - imp_homo * bb,
            imp_homo * aa / back - exp_homo * nuclear_aa,
            imp_hetero * ab / back - exp_hetero * nuclear_ab,
            imp_homo * bb / back - exp_homo * nuclear_bb,
        ]

    names = ["degradation", "exp_hetero", "exp_homo", "imp_hetero", "imp_homo", "phos"]
    with pm.Model() as model:
        rates = tuple(10 ** pm.Uniform(name, -5, 5) for name in names)
        sigma = 10 ** pm.Uniform("sigma", -5, 5, shape=3)
        y0 = [207.6 * ratio, 207.6 * (1 - ratio), 0, 0, 0, 0, 0, 0]
        y = pmp.ODE(rhs, y0, measured.index, args=rates).solve()
        a, b, ab, aa, bb = (y[:, i] for i in range(5))
        active_a, active_b = ab + 2 * spec * aa, ab + 2 * (1 - spec) * bb
        all_a, all_b = active_a + spec * a, active_b + (1 - spec) * b
        shares = pt.stack([active_a / all_a, active_b / all_b, all_a / (all_a + all_b)], axis=1)
        pm.Normal("y", 100 * shares, sigma, observed=measured.to_numpy())
    return model


def lynx_hare(data=DATA):
    """Lotka-Volterra on the Hudson's Bay pelts, as in posteriordb."""
    pelts = json.loads((data / "lynx_hare" / "data.json").read_text())

    def rhs(t, z, theta):
        return [(theta[0] - theta[1] * z[1]) * z[0], (-theta[2] + theta[3] * z[0]) * z[1]]

    with pm.Model() as model:
        theta = pm.TruncatedNormal("theta", [1, 0.05, 1, 0.05], [0.5, 0.05, 0.5, 0.05], lower=0)
        start = pm.LogNormal("start", np.log(10), 1, shape=2)
        sigma = pm.LogNormal("sigma", -1, 1, shape=2)
        ode = pmp.ODE(rhs, start, [0, *pelts["ts"]], args=(theta,))
        pm.LogNormal("y", pt.log(ode.solve()), sigma, observed=[pelts["y_init"], *pelts["y"]])
    return model


def fitzhugh_nagumo():
    def rhs(t, z, a, b, c):
        return [c * (z[0] - z[0] ** 3 / 3 + z[1]), -(z[0] - a + b * z[1]) / c]

    times = np.arange(1.0, 21)
    data = simulate(rhs, [-1, 1], times, (0.2, 0.2, 3), 0.05)
    with pm.Model() as model:
        args = pm.Normal("a", 0, 0.5), pm.Normal("b", 0, 0.5), pm.LogNormal("c", 1, 0.5)
        ode = pmp.ODE(rhs, [-1, 1], times, args=args)
        pm.Normal("y", ode.solve(), 0.05, observed=data)
    return model


def forced_spring():
    """Two unknown frequencies, seen for 40 and 17 periods at random times, with unknown noise."""

    def rhs(t, z, natural, damping, force, forcing):
        return [z[1], force * np.cos(forcing * t) - natural**2 * z[0] - damping * z[1]]

    times = np.sort(np.random.default_rng(1).uniform(0, 40, 120))
    data = simulate(rhs, [1, 0], times, (6.3, 0.05, 15, 2.7), 0.1)[:, 0]
    with pm.Model() as model:
        natural, forcing = pm.Uniform("natural", 0.5, 10), pm.Uniform("forcing", 0.5, 10)
        args = natural, pm.LogNormal("damping", -2, 1), pm.LogNormal("force", 2, 1), forcing
        position = pmp.ODE(rhs, [1, 0], times, args=args).solve()[:, 0]
        pm.Normal("y", position, pm.HalfNormal("sigma"), observed=data)
    return model


def absorption(t, y, ka, ke):
    return [-ka * y[0], ka * y[0] - ke * y[1]]


def concentration(times, ka, ke, volume):
    return 100 / volume * ka / (ka - ke) * (np.exp(-ke * times) - np.exp(-ka * times))


def flip_flop():
    """An oral dose. Exchanging the two rates, and scaling the volume, gives the same curve."""
    data = np.random.default_rng(0).normal(concentration(SAMPLING_TIMES, 1, 0.2, 10), 0.2)
    with pm.Model() as model:
        ka, ke = pm.LogNormal("ka", -0.7, 1), pm.LogNormal("ke", -0.9, 1)
        volume = pm.LogNormal("volume", 1.5, 1)
        amount = pmp.ODE(absorption, [100, 0], SAMPLING_TIMES, args=(ka, ke)).solve()[:, 1]
        pm.Normal("y", amount / volume, 0.2, observed=data)
    return model


def flip_flop_population(centred, n=12):
    """The same with random effects, so that each subject can also flip by itself."""
    rng = np.random.default_rng(0)
    times, subject = np.tile(SAMPLING_TIMES, n), np.repeat(range(n), len(SAMPLING_TIMES))
    truth = rng.lognormal(np.log([1, 0.2, 10]), 0.2, (n, 3))
    data = rng.normal(concentration(times, *truth[subject].T), 0.2)
    with pm.Model() as model:
        typical = pm.Normal("typical", [-0.7, -0.9, 1.5], 1)
        spread = pm.HalfNormal("spread", 0.3, shape=3)
        if centred:
            own = pm.LogNormal("own", typical, spread, shape=(n, 3))
        else:
            own = pt.exp(typical + spread * pm.Normal("effects", shape=(n, 3)))
        ka, ke, volume = (own[:, i] for i in range(3))
        y0 = np.tile([100.0, 0], (n, 1))
        amount = pmp.ODE.batch(absorption, y0, times, subject=subject, args=(ka, ke)).solve()[:, 1]
        pm.Normal("y", amount / volume[subject], pm.HalfNormal("sigma"), observed=data)
    return model
