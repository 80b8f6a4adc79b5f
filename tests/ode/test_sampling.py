"""Real data, every sampler, and processes that share a cache."""

import json
import os
import pickle
import subprocess
import sys

import cloudpickle
import jax
import numpy as np
import pandas as pd
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from pymc.sampling.jax import get_jaxified_logp

import pymc_probnum as pmp
from tests.support import PYTHON, decay, one_compartment, sir

QUIET = {"random_seed": 1, "quiet": True}


@pytest.mark.slow
def test_lynx_and_hare_match_the_reference_posterior(shared_data):
    data = json.loads((shared_data / "lynx_hare" / "data.json").read_text())

    def lotka_volterra(t, z, theta):
        return [(theta[0] - theta[1] * z[1]) * z[0], (-theta[2] + theta[3] * z[0]) * z[1]]

    centre = [1, 0.05, 1, 0.05]
    with pm.Model():
        theta = pm.TruncatedNormal("theta", centre, [0.5, 0.05, 0.5, 0.05], lower=0, initval=centre)
        start, sigma = (
            pm.LogNormal("start", np.log(10), 1, shape=2),
            pm.LogNormal("sigma", -1, 1, shape=2),
        )
        ode = pmp.ODE(lotka_volterra, start, [0, *data["ts"]], args=(theta,))
        pm.LogNormal("pelts", pt.log(ode.solve()), sigma, observed=[data["y_init"], *data["y"]])
        # The posterior has minor modes that trap jittered chains. Every chain counts here.
        posterior = pm.sample(1000, chains=8, **pmp.find_start(), **QUIET).posterior
    draws = np.concatenate([posterior[name].values for name in ("theta", "start", "sigma")], -1)
    mean = [0.54686, 0.027747, 0.80010, 0.024086, 34.035, 5.9359, 0.24806, 0.25102]
    sd = np.array([0.06306, 0.004155, 0.08937, 0.003528, 2.917, 0.5306, 0.04326, 0.04359])
    np.testing.assert_allclose((draws.mean((0, 1)) - mean) / sd, 0, atol=0.15)
    np.testing.assert_allclose(draws.std((0, 1)), sd, rtol=0.15)


def test_boarding_school_influenza_matches_its_reference(shared_data):
    table = pd.read_csv(shared_data / "boarding_school_flu" / "data.csv")
    with pm.Model():
        beta, gamma = (
            pm.TruncatedNormal("beta", 2, 1, lower=0),
            pm.TruncatedNormal("gamma", 0.4, 0.5, lower=0),
        )
        ode = pmp.ODE(sir, [762, 1, 0], table["day"], args=(beta / 763, gamma))
        alpha = 1 / pm.Exponential("dispersion", 5)
        pm.NegativeBinomial("in_bed", mu=ode.solve()[:, 1], alpha=alpha, observed=table["in_bed"])
        posterior = pm.sample(2000, **QUIET).posterior
    for name, mean, sd in [
        ("beta", 1.7349, 0.0528),
        ("gamma", 0.5420, 0.0454),
        ("dispersion", 0.1375, 0.0748),
    ]:
        assert posterior[name].mean() == pytest.approx(mean, abs=0.1 * sd)
        assert posterior[name].std() == pytest.approx(sd, rel=0.1)


@pytest.mark.slow
def test_hierarchical_theophylline_matches_its_closed_form(shared_data):
    table = pd.read_csv(shared_data / "theophylline" / "data.csv").sample(120, random_state=0)
    subject, names = pd.factorize(table["subject"])
    dose, times = table.groupby(subject)["dose_mg_per_kg"].first().values, table["time_h"].values

    def build(closed_form):
        with pm.Model(coords={"subject": names}) as model:
            centre = pm.Normal("centre", [0.5, -2.5, -3], 0.5)
            effects = pm.Normal("effects", shape=(12, 3)) * pm.HalfNormal("spread", 0.5, shape=3)
            ka, ke, clearance = (pt.exp(centre + effects)[:, i] for i in range(3))
            if closed_form:
                height = (dose * ke * ka / (clearance * (ka - ke)))[subject]
                mean = height * (pt.exp(-ke[subject] * times) - pt.exp(-ka[subject] * times))
            else:
                y0, args = np.c_[dose, np.zeros(12)], (ka, ke, clearance / ke)
                mean = pmp.ODE.batch(
                    one_compartment, y0, times, subject=subject, args=args
                ).solve()[:, 1]
            pm.Normal("y", mean, pm.HalfNormal("sigma"), observed=table["conc_mg_per_l"])
        return model

    model = build(closed_form=False)
    with model:
        posterior = pm.sample(300, chains=2, **QUIET).posterior
    np.testing.assert_allclose(
        posterior["centre"].mean(("chain", "draw")), [0.466, -2.455, -3.227], atol=0.1
    )
    ours, exact = (m.compile_fn([m.logp(), m.dlogp()], mode=PYTHON) for m in (model, build(True)))
    for draw in range(0, 300, 30):
        at = {name: x.values for name, x in posterior.isel(chain=0, draw=draw).items()}
        at |= {f"{name}_log__": np.log(at.pop(name)) for name in ("spread", "sigma")}
        for found, expected in zip(ours(at), exact(at), strict=True):
            np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-4)


@pytest.fixture(scope="module")
def model():
    """All three uses of a forward model, one of them stiff and dosed, with lambdas throughout."""
    times = np.array([0.5, 1, 2, 3])
    data = 2 * np.exp(-0.5 * times)
    with pm.Model() as model:
        k = pm.LogNormal("k", -0.5, 0.5)
        coarse = pmp.ODE(lambda t, y: -k * y, 2, times, method=pmp.Heun(step=0.25))
        dosed = pmp.ODE(lambda t, y: -k * y, 0, times, jumps=([0], [2]), method=pmp.Rosenbrock())
        pm.Normal("plain", dosed.solve(), 0.1, observed=data)
        pmp.InflatedNormal(
            "inflated", coarse, sigma=0.1, observe=lambda y: 2 * y, observed=2 * data
        )
        pm.Normal("sampled", pmp.RandomSolution("z", coarse), 0.1, observed=data)
    return model


@pytest.mark.parametrize(
    "options",
    [
        {"nuts_sampler": "nutpie", "cores": 2},
        {"nuts_sampler": "pymc", "cores": 2, "mp_ctx": "spawn"},
        {"nuts_sampler": "numpyro"},
        {"nuts_sampler": "blackjax"},
    ],
    ids=lambda options: options["nuts_sampler"],
)
def test_every_sampler_finds_the_posterior(model, options):
    k = pm.sample(300, tune=300, chains=2, model=model, **options, **QUIET).posterior["k"]
    assert k.mean() == pytest.approx(0.5, abs=0.005)
    assert k.std() == pytest.approx(0.0166, rel=0.2)


def test_optimisers_find_it_too():
    with pm.Model():
        ode = pmp.ODE(decay, 2, [1, 2], args=(pm.LogNormal("k"),), method=pmp.RK4(step=0.25))
        pmp.InflatedNormal("y", ode, sigma=0.03, observed=2 * np.exp([-0.5, -1]))
        mode = pm.find_MAP(progressbar=False)["k"]
        optimiser = pm.adam(learning_rate=0.01)
        fitted = pm.fit(3000, obj_optimizer=optimiser, random_seed=1, progressbar=False).mean.eval()
    np.testing.assert_allclose([mode, np.exp(fitted[0])], 0.5, atol=0.02)


def test_jax_gives_the_same_density_and_gradient(model):
    point = {
        "k_log__": np.array(-0.6),
        "z_noise": np.random.default_rng(0).normal(size=model["z_noise"].type.shape),
    }
    logp, gradient = model.compile_fn([model.logp(), model.dlogp()])(point)
    both = jax.value_and_grad(get_jaxified_logp(model))
    found, slopes = jax.jit(both)(list(point.values()))
    np.testing.assert_allclose(found, logp, rtol=1e-12)
    np.testing.assert_allclose(np.concatenate([x.ravel() for x in slopes]), gradient, rtol=1e-10)
    np.testing.assert_allclose(
        jax.vmap(both)([np.stack([x, x]) for x in point.values()])[0], [logp] * 2
    )


def test_a_lambda_survives_pickling_twice(model):
    k = pt.scalar()
    solution = pmp.ODE(lambda t, y: -k * y, 2, [1]).solve()[0]
    f = pytensor.function([k], [solution, pt.grad(solution, k)])
    for _ in range(2):
        f, model = pickle.loads(pickle.dumps(f)), cloudpickle.loads(cloudpickle.dumps(model))
    np.testing.assert_allclose(f(0.5), np.exp(-0.5) * np.array([2, -2]), rtol=1e-6)
    assert np.isfinite(model.compile_logp(mode=PYTHON)(model.initial_point()))


@pytest.mark.parametrize("inflated", [False, True])
def test_value_and_gradient_share_one_forward_pass(inflated):
    k = pt.scalar()
    ode = pmp.ODE(decay, 2, [1], args=(k,), method=pmp.Euler(step=0.1))
    likelihood = pmp.InflatedNormal.dist(ode, sigma=1) if inflated else pm.Normal.dist(ode.solve())
    cost = pm.logp(likelihood, [1.0]).sum()
    nodes = pytensor.function([k], [cost, pt.grad(cost, k)]).maker.fgraph.toposort()
    ours = [
        (type(n.op).__name__, n.op.wanted, n.op.taped) for n in nodes if hasattr(n.op, "program")
    ]
    assert ours == [("Integrate", ("equation0",), True), ("Adjoint", ("equation0",), True)]


SCRIPT = """
import sys, pytensor, pytensor.tensor as pt, pymc_probnum as pmp
k, factor = pt.scalar(), float(sys.argv[1])
solution = pmp.ODE(lambda t, y: -factor * k * y, 1, [1]).solve()
print(pytensor.function([k], solution)(1)[0], "jax" in sys.modules)
"""


@pytest.mark.slow
def test_processes_share_a_cold_cache_and_an_edit_is_never_stale(tmp_path):
    environment = os.environ | {"PYTENSOR_FLAGS": f"base_compiledir={tmp_path.as_posix()}"}
    for factors in (["2", "2"], ["3"]):
        commands = [[sys.executable, "-c", SCRIPT, factor] for factor in factors]
        runs = [
            subprocess.Popen(c, env=environment, stdout=subprocess.PIPE, text=True)
            for c in commands
        ]
        for run, factor in zip(runs, factors, strict=True):
            result, imports_jax = run.communicate()[0].split()
            assert float(result) == pytest.approx(np.exp(-float(factor)), rel=1e-5)
            assert imports_jax == "False"
