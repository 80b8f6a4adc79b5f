"""How often the quickstart's fits hold the truth: `python -m benchmarks.quickstart`."""

import numpy as np
import nutpie
import pymc as pm
from scipy import stats

import pymc_probnum as pmp
from benchmarks.timing import print_table
from case_studies.quickstart import SIGMA, START, TIMES, TRUTH, fitzhugh_nagumo, simulate

SEEDS = range(20)
COARSE = pmp.ImplicitEuler(step=0.1)


def row(label, method, inflate):
    """The quickstart's model, with its data in `pm.Data` so that it is compiled only once."""
    with pm.Model() as model:
        args = pm.Normal("a", 0, 0.5), pm.Normal("b", 0, 0.5), pm.LogNormal("c", 1, 0.5)
        ode = pmp.ODE(fitzhugh_nagumo, START, TIMES, args=args, method=method)
        data = pm.Data("data", simulate(0))
        if inflate:
            pmp.InflatedNormal("y", ode, sigma=SIGMA, observed=data)
        else:
            pm.Normal("y", ode.solve(), SIGMA, observed=data)
        compiled = nutpie.compile_pymc_model(model, initial_points=pmp.find_start()["initvals"])
    truth, held = np.array([*TRUTH.values()]), []
    for seed in SEEDS:
        fit = nutpie.sample(
            compiled.with_data(data=simulate(seed)),
            draws=2000,
            chains=1,
            seed=seed + 1,
            progress_bar=False,
        )
        draws = np.array([fit.posterior[name].values.ravel() for name in TRUTH])
        low, high = np.quantile(draws, [0.025, 0.975], axis=1)
        inside, offset = (low < truth) & (truth < high), truth - draws.mean(axis=1)
        is_in_region = offset @ np.linalg.solve(np.cov(draws), offset) < stats.chi2.ppf(0.95, 3)
        held.append([is_in_region, inside.all(), *inside])
    return label, *np.sum(held, axis=0)


if __name__ == "__main__":
    fits = [
        ("Inflated", COARSE, True),
        ("An accurate solver", pmp.Tsit5(), False),
        ("Solver error ignored", COARSE, False),
    ]
    header = ["fit", "joint region", "all three intervals", *TRUTH]
    print_table(header, (row(*fit) for fit in fits))
