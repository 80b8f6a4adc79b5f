"""Warfarin's concentration and effect in 32 subjects, with a lag and correlated random effects.

Run `python -m benchmarks.warfarin FILE`, with the `warfarin` table of the R package nlmixr2data.
Without a file, it simulates a trial like that one.
"""

import sys
import time

import arviz as az
import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt

import pymc_probnum as pmp

from .timing import print_table


def turnover(t, y, ka, clearance, volume, baseline, ec50, kout):
    gut, blood, activity = y
    level = blood / volume
    made = kout * baseline * ec50 / (ec50 + level)
    return [-ka * gut, ka * gut - clearance * level, made - kout * activity]


def log_normal(name: str, typical: float, spread: float, is_centred: np.ndarray):
    """Each subject's value. Centring suits only the subjects whose data say much about it."""
    mean, sd = pm.Normal(f"log_{name}", np.log(typical), 0.5), pm.Gamma(f"{name}_sd", 3, 3 / spread)
    z = pm.Normal(f"{name}_z", mean * is_centred, pt.switch(is_centred, sd, 1), dims="id")
    return pt.exp(pt.switch(is_centred, z, mean + sd * z))


def model_of(table: pd.DataFrame) -> pm.Model:
    subject, ids = pd.factorize(table["id"])
    size = table.groupby(subject)["wt"].first().to_numpy() / 70
    cp, pca = (((table["evid"] == 0) & (table["dvid"] == x)).to_numpy() for x in ("cp", "pca"))
    with pm.Model(coords={"id": ids, "effect": ["clearance", "volume"]}) as model:
        typical = pm.Normal("typical", np.log([0.13, 8]), 0.5, dims="effect")
        spreads = pm.HalfNormal.dist(0.5, shape=2)
        root, *_ = pm.LKJCholeskyCov("omega", n=2, eta=2, sd_dist=spreads)
        logs = pm.MvNormal("logs", typical, chol=root, dims=("id", "effect"))
        clearance, volume = pt.exp(logs[:, 0]) * size**0.75, pt.exp(logs[:, 1]) * size
        ka = log_normal("ka", 1.2, 0.6, np.bincount(subject, cp & (table["time"] < 12)) > 0)
        everyone = np.ones(len(ids), bool)
        baseline, ec50 = (
            log_normal("baseline", 100, 0.1, everyone),
            log_normal("ec50", 1, 0.4, everyone),
        )
        states = pmp.ODE.from_table(
            turnover,
            table,
            [0, 0, baseline],
            args=(ka, clearance, volume, baseline, ec50),
            shared=pm.LogNormal("kout", np.log(0.05), 0.5),
            lag={1: pm.LogNormal("lag", np.log(0.8), 0.3)},
        ).solve()
        level = states[cp, 1] / volume[subject[cp]]
        constant, share = pm.LogNormal("constant", -1, 0.5), pm.LogNormal("share", -2.3, 0.5)
        sigma = pt.sqrt(constant**2 + (share * level) ** 2)
        pm.Normal("cp", level, sigma, observed=table["dv"][cp].to_numpy())
        sigma = pm.LogNormal("pca_sigma", 1.5, 0.5)
        pm.Normal("pca", states[pca, 2], sigma, observed=table["dv"][pca].to_numpy())
    return model


def simulated() -> pd.DataFrame:
    rows = [{"time": 0, "evid": 1, "amt": 100}]
    rows += [{"time": t, "evid": 0, "dvid": "cp"} for t in (1, 2, 3, 6, 12, 24, 48, 72, 120)]
    rows += [{"time": t, "evid": 0, "dvid": "pca"} for t in (0, 24, 36, 48, 72, 96, 144)]
    one = pd.DataFrame(rows).sort_values("time", kind="stable")
    table = pd.concat([one.assign(id=i, wt=55 + i, dv=0.0) for i in range(32)], ignore_index=True)
    model = model_of(table)
    for name, x in zip(("cp", "pca"), pm.draw(model.observed_RVs, random_seed=0), strict=True):
        table.loc[table["dvid"] == name, "dv"] = x
    return table


if __name__ == "__main__":
    data, start = pd.read_csv(sys.argv[1]) if sys.argv[1:] else simulated(), time.process_time()
    with model_of(data) as model:
        # A lag has a mode between any two sampling times, so it starts at its prior's centre.
        start_up = {"jitter_rvs": set(model.free_RVs) - {model["lag"]}}
        options = {"target_accept": 0.9, "random_seed": 1, "quiet": True}
        fit = pm.sample(500, chains=4, cores=1, compile_kwargs=start_up, **options)
    seconds, stats = time.process_time() - start, fit.sample_stats
    summary = az.summary(fit, var_names=[x.name for x in model.free_RVs], round_to=3)
    print(summary[~summary.index.str.contains(r"_z|logs")].to_string())
    row = {
        "Divergences": int(stats["diverging"].sum()),
        "Largest R-hat": f"{summary['r_hat'].max()} ({summary['r_hat'].idxmax()})",
        "Least bulk ESS": f"{summary['ess_bulk'].min():.0f}",
        "Gradients a draw": f"{float(stats['n_steps'].mean()):.0f}",
        "CPU time": f"{seconds:.0f} s",
    }
    print_table([*row], [[*row.values()]])
