"""Does memory stay flat while a large mesh is sampled?

    python -m benchmarks.fem_memory [SAMPLER ...]

Each sampler runs in its own process, and takes one gradient for each draw.
"""

import sys
import threading
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import skfem

import pymc_probnum as pmp
from benchmarks.fem import block, square
from benchmarks.processes import peak_megabytes
from benchmarks.timing import print_table

CELLS, GRADIENTS = 450, 200
ONE_STEP = {
    "nutpie": {"max_treedepth": 1},
    "pymc": {"max_treedepth": 1, "early_max_treedepth": 1},
    "numpyro": {"max_tree_depth": 1},
}


def row(sampler):
    mesh, element = square(CELLS)
    with pm.Model():
        a = pt.exp(pm.Normal("theta", shape=64))[block(mesh.p[:, mesh.t].mean(axis=1))]
        points = np.random.default_rng(0).uniform(size=(2, 25))
        forward = pmp.Diffusion(skfem.Basis(mesh, element), coefficient=a, source=1, points=points)
        pm.Normal("y", forward.solve(), 0.05, observed=np.zeros(25))

        peaks, done = [], threading.Event()

        def watch():
            while not done.wait(0.2):
                peaks.append(peak_megabytes())

        threading.Thread(target=watch, daemon=True).start()
        idata = pm.sample(
            GRADIENTS,
            tune=20,
            chains=1,
            nuts_sampler=sampler,
            nuts=ONE_STEP[sampler],
            progressbar=False,
            compute_convergence_checks=False,
            random_seed=0,
        )
        done.set()
    quarters = (f"{part[-1]:,.0f} MB" for part in np.array_split(peaks, 4))
    return sampler, int(idata.sample_stats.n_steps.sum()), *quarters


if __name__ == "__main__":
    header = "sampler", "gradients", "peak after 1/4 of the run", "1/2", "3/4", "all"
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
        print_table(header, pool.map(row, sys.argv[1:] or ONE_STEP))
