"""What a Laplace posterior of a conductivity field costs, as its mesh is refined.

python -m benchmarks.laplace
"""

import time

import numpy as np
import pymc as pm
import skfem

import pymc_probnum as pmp
from benchmarks.mesh_coverage import value
from benchmarks.timing import duration, print_table

RNG = np.random.default_rng(0)
SENSORS, SIGMA = RNG.uniform(0.02, 0.98, (2, 300)), 0.005
NOISE = SIGMA * RNG.normal(size=300)
DENSE = 2000  # unknowns, up to which the whole Hessian is formed too


def heads(basis, conductivity):
    centres = basis.mesh.p[:, basis.mesh.t].mean(axis=1)
    a = conductivity(centres)
    return pmp.Diffusion(basis, coefficient=a, source=10, points=SENSORS).solve()


def model_on(n):
    """The same true field and noise, on any mesh."""
    side = np.linspace(0, 1, n + 1)
    basis = skfem.Basis(skfem.MeshTri.init_tensor(side, side), skfem.ElementTriP1())
    truth = pmp.MaternField(basis, 0.3, spacing=1 / 16)
    truth = truth.log_gaussian(np.random.default_rng(1).normal(size=truth.terms), sigma=0.5)
    data, prior = value(heads(basis, truth)) + NOISE, pmp.MaternField(basis, 0.3)
    with pm.Model() as model:
        field = prior.log_gaussian(pm.Normal("w", shape=prior.terms), sigma=0.5)
        pm.Normal("y", heads(basis, field), SIGMA, observed=data)
    return model


def worst_sd_error(model, laplace):
    """Against the inverse of the whole Hessian, over all the weights."""
    gradient, mode = model.compile_dlogp(), laplace["mode"].to_numpy()
    steps = 1e-5 * np.eye(len(mode))
    hessian = np.array([gradient({"w": mode - d}) - gradient({"w": mode + d}) for d in steps])
    exact = np.sqrt(np.diag(np.linalg.inv(hessian / 2e-5)))
    return np.abs(laplace["sd"].to_numpy() / exact - 1).max()


def row(n):
    model, start = model_on(n), time.process_time()
    fit = pmp.fit_laplace(100, model=model, random_seed=0)
    seconds, laplace = time.process_time() - start, fit["laplace"]
    assert fit.attrs["converged"]
    size = laplace["mode"].size
    error = f"{worst_sd_error(model, laplace):.1%}" if size <= DENSE else ""
    counts = (n + 1) ** 2, size, laplace["eigenvalues"].size, 2 * fit.attrs["n_gradients"]
    return *(f"{count:,}" for count in counts), duration(seconds), error


if __name__ == "__main__":
    header = "nodes", "weights", "rank", "solves", "CPU time", "worst error of an sd"
    print_table(header, map(row, (16, 24, 32, 64, 128)))
