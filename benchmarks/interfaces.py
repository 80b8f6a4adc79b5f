"""Each feature through each interface that users call, beside the fastest peer there.

Run `python -m benchmarks.interfaces`, optionally with words that pick rows. Every side runs in
its own process. A job is called at a small size, which is mostly compiling, and at its full size;
its run time is the difference of the best of three. Peers reach PyMC through `pytensor.wrap_jax`.
"""

import logging
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import skfem
from scipy import stats

import pymc_probnum as pmp

from . import contestants as c
from . import fem, populations
from .problems import FITZHUGH_NAGUMO, HIRES, HODGKIN_HUXLEY, NETWORK, SEIR, Problem, lorenz96
from .processes import in_new_process, peak_megabytes
from .timing import duration, print_table, ratio

type Job = Callable[[bool], object]  # its argument says whether to run at full size


class Row(NamedTuple):
    """
    Attributes:
        ours, peer, empty: Each makes a job. The last has no solver, to show the interface's cost.
        settings: Finds the arguments of `ours`, in a process of its own.
    """

    name: str
    interface: str
    ours: Callable[..., Job]
    peer_name: str
    peer: Callable[[], Job]
    empty: Callable[[], Job] | None = None
    settings: Callable[[], tuple] = tuple


def repeated(call: c.Call, times: int) -> Job:
    return lambda full: [call() for _ in range(1 + times * full)]


def sampling(model: pm.Model, sampler: str, backend: str | None = None) -> Job:
    options = {"nuts_sampler": sampler, "backend": backend, "chains": 1, "random_seed": 1}
    options |= {"quiet": True, "compute_convergence_checks": False, "model": model}
    options |= {
        "nutpie": {"compile_kwargs": {"jitter_rvs": set()}},
        "pymc": {"init": "adapt_diag"},
        "numpyro": {"nuts": {"jitter": False}},
    }[sampler]
    return lambda full: pm.sample(2000 if full else 10, tune=200, **options)


def predicting(model: pm.Model, problem: Problem, backend: str | None = None) -> Job:
    draws = problem.theta * np.random.default_rng(0).lognormal(0, 0.02, (4001, len(problem.theta)))

    def job(full):
        points = [{"theta": theta} for theta in draws[: None if full else 1]]
        return pm.sample_posterior_predictive(points, model, progressbar=False, backend=backend)

    return job


def ode_job(problem: Problem, use: str, interface: str, peer: Callable | None, method) -> Job:
    """`peer` makes a JAX solver, or for InflatedNormal a log-likelihood, given a problem."""
    if peer is None:
        model, backend = c.model(problem, method, use), None
    elif use == "RandomSolution":
        return repeated(c.lax_scan_randomised(problem, method.step), 200)
    elif interface == "gradient":
        log_likelihood = (
            peer(problem) if use == "InflatedNormal" else c.gaussian(problem, peer(problem))
        )
        return repeated(c.jax_posterior(problem, log_likelihood), 200)
    else:
        model, backend = c.model(problem, pytensor.wrap_jax(peer(problem))), "jax"
    if interface == "gradient":
        return repeated(c.compiled(model), 200)
    if interface == "predictive":
        return predicting(model, problem, backend)
    if interface == "eval":
        mean, theta = model["y"].owner.op.dist_params(model["y"].owner)[0], model["theta"]
        mode = {} if peer is None else {"mode": "JAX"}
        return repeated(lambda: np.asarray(mean.eval({theta: problem.theta}, **mode)), 2000)
    return sampling(model, interface, backend if interface != "numpyro" else None)


def ode_row(problem: Problem, method, interface: str, peer: str, use: str = "solve") -> Row:
    solvers = {
        "diffrax": partial(
            c.diffrax_like, method=method, differentiated=interface not in ("eval", "predictive")
        ),
        "lax.scan": lambda p: c.lax_scan_rk4(p, method.step),
        "probdiffeq": lambda p: c.probdiffeq_likelihood(p, method.step, isotropic=True),
    }

    def equally_accurate() -> tuple:
        if not hasattr(method, "rtol"):
            return (method,)
        error = problem.error(solvers[peer](problem)(problem.theta))
        return (c.matched(problem, type(method), error),)

    job = partial(ode_job, problem, use, interface)
    name = f"{type(method).__name__}, {use}, {problem.name}"
    empty = partial(job, None, lambda theta: theta[0] * problem.exact)
    empty = empty if interface in ("predictive", "eval") else None
    theirs = partial(job, solvers[peer], method)
    return Row(name, interface, partial(job, None), peer, theirs, empty, equally_accurate)


def ensemble_row(at_once: bool) -> Row:
    times, size = populations.STEP * np.arange(1, populations.N_STEPS + 1), 500 if at_once else None

    def drawing(paths) -> Job:
        return lambda full: pm.draw(paths, 1 + full * (20 if at_once else 20 * 500))

    def ours() -> Job:
        problem, method = FITZHUGH_NAGUMO, pmp.ImplicitEuler(populations.STEP)
        ode = pmp.ODE(problem.field(pt), problem.y0, times, args=(problem.theta,), method=method)
        return drawing(pmp.RandomSolution.dist(ode, size=size))

    def peer() -> Job:
        ensembles = repeated(populations.jax_ensemble(pmp.ImplicitEuler, pmp.LocalErrorNoise()), 20)
        return lambda full: np.stack(ensembles(full))  # one array, as pm.draw returns

    def empty() -> Job:
        return drawing(pm.Normal.dist(size=size)[..., None, None] * np.c_[times, times])

    name = f"500 paths by `{'size' if at_once else 'draws'}=`"
    return Row(name, "pm.draw", ours, "vmap of lax.scan", peer, empty)


def batch_job(is_peer: bool) -> Job:
    trial = populations.Trial(200)
    return repeated(trial.peers()[0]["forward"] if is_peer else c.compiled(trial.model(1e-6)), 200)


def l_shape_job(refinements: int, is_peer: bool) -> Job:
    mesh, element, rng = (
        skfem.MeshTri.init_lshaped().refined(refinements),
        skfem.ElementTriP1(),
        np.random.default_rng(0),
    )
    blocks, points = fem.block((mesh.p[:, mesh.t].mean(1) + 1) / 2), rng.uniform(-1, 0, (2, 25))
    if is_peer:
        return repeated(fem.peers(mesh, element, blocks, points, np.zeros(64))["tuned"], 20)
    with pm.Model() as model:
        coefficient = pt.exp(pm.Normal("theta", shape=64))[blocks]
        forward = pmp.Diffusion(
            skfem.Basis(mesh, element), coefficient=coefficient, source=10, points=points
        )
        pm.Normal("y", forward.solve(), 0.05, observed=np.ones(25))
    return repeated(c.compiled(model), 20)


def quadrature_job(is_peer: bool) -> Job:
    """The mean of an exponential of 20 uniform variables, to seven digits."""
    rates = 1 / np.arange(1, 21) ** 2
    exact = np.prod(np.expm1(rates) / rates)

    def integrand(x):
        return np.exp(x @ rates)

    def sobol(power):
        return integrand(stats.qmc.Sobol(20, rng=0).random_base2(power)).mean()

    if is_peer:
        enough = next(power for power in range(8, 24) if abs(sobol(power) / exact - 1) < 1e-7)
        return repeated(partial(sobol, enough), 10)
    priors = [stats.uniform()] * 20
    return repeated(partial(pmp.smolyak, integrand, priors, rtol=1e-7, progressbar=False), 10)


def check_job(is_peer: bool) -> Job:
    """Whether a coarse fit can be trusted. Both sides' compile times include making that fit."""
    model = c.model(SEIR, pmp.Heun(1))
    idata = sampling(model, "nutpie")(True)
    if is_peer:
        return repeated(partial(sampling(c.model(SEIR, TSIT5), "nutpie"), True), 2)
    return repeated(partial(pmp.check_solver, idata, model), 2)


def both(name: str, interface: str, peer: str, job: Callable[[bool], Job]) -> Row:
    return Row(name, interface, partial(job, False), peer, partial(job, True))


TSIT5 = pmp.Tsit5(1e-6, 1e-6)
ROWS = [
    ode_row(HODGKIN_HUXLEY, pmp.Euler(0.025), "gradient", "diffrax"),
    ode_row(SEIR, pmp.Heun(0.5), "gradient", "diffrax"),
    ode_row(NETWORK, pmp.RK4(0.05), "gradient", "lax.scan"),
    ode_row(NETWORK, pmp.ImplicitEuler(0.05), "gradient", "diffrax"),
    ode_row(HIRES, pmp.Rosenbrock(1e-6, 1e-10), "gradient", "diffrax"),
    ode_row(HODGKIN_HUXLEY, pmp.Euler(0.025), "gradient", "probdiffeq", "InflatedNormal"),
    ode_row(SEIR, pmp.Euler(0.5), "gradient", "probdiffeq", "InflatedNormal"),
    ode_row(lorenz96(1000, end=1), pmp.Euler(0.005), "gradient", "probdiffeq", "InflatedNormal"),
    ode_row(SEIR, pmp.RK4(1), "gradient", "lax.scan", "RandomSolution"),
    ode_row(FITZHUGH_NAGUMO, TSIT5, "nutpie", "diffrax"),
    ode_row(FITZHUGH_NAGUMO, TSIT5, "pymc", "diffrax"),
    ode_row(FITZHUGH_NAGUMO, TSIT5, "numpyro", "diffrax"),
    ode_row(NETWORK, TSIT5, "nutpie", "diffrax"),
    ode_row(NETWORK, TSIT5, "numpyro", "diffrax"),
    ode_row(SEIR, TSIT5, "predictive", "diffrax"),
    ode_row(HODGKIN_HUXLEY, TSIT5, "eval", "diffrax"),
    ensemble_row(at_once=True),
    ensemble_row(at_once=False),
    both("200 subjects", "gradient", "diffrax, vmap", batch_job),
    both(
        "L-shape, 1,536 elements, solve",
        "gradient",
        "scikit-fem, value",
        partial(l_shape_job, 4),
    ),
    both(
        "L-shape, 98,304 elements, solve",
        "gradient",
        "scikit-fem, value",
        partial(l_shape_job, 7),
    ),
    both("20 variables", "smolyak", "Sobol", quadrature_job),
    both("Heun, SEIR by age (32)", "check_solver", "our own refit", check_job),
]


def settings_of(row: int) -> tuple:
    return ROWS[row].settings()


def measure(row: int, side: str, with_run: bool, *settings) -> tuple[float, float, float]:
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)

    def timed(full: bool) -> float:
        start = time.perf_counter()
        job(full)
        return time.perf_counter() - start

    start = time.perf_counter()
    job = getattr(ROWS[row], side)(*settings)
    first = time.perf_counter() - start + timed(False)
    run = min(map(timed, [True] * 3)) - min(map(timed, [False] * 3)) if with_run else np.nan
    return first, run, peak_megabytes()


def rows(words: list[str]) -> Iterator[tuple]:
    for row, (name, interface, _, peer, _, empty, _) in enumerate(ROWS):
        if words and not any(word in f"{name} {interface}" for word in words):
            continue
        with TemporaryDirectory() as cache:
            settings = in_new_process(cache, settings_of, row)
        with TemporaryDirectory() as cache:
            cold, run, memory = in_new_process(cache, measure, row, "ours", True, *settings)
            warm = in_new_process(cache, measure, row, "ours", False, *settings)[0]
            peer_cold, peer_run, peer_memory = in_new_process(cache, measure, row, "peer", True)
            least = empty and in_new_process(cache, measure, row, "empty", True)[1]
        yield (
            name,
            interface,
            f"{cold:.1f} / {warm:.1f} s",
            duration(run) + (f" ({duration(least)})" if empty else ""),
            f"{memory:.0f} MB",
            f"{peer}: {peer_cold:.1f} s, {duration(peer_run)}, {peer_memory:.0f} MB",
            ratio(peer_run / run),
        )


if __name__ == "__main__":
    header = ("Feature", "Interface", "Compile, cold / warm", "Run", "Peak memory")
    print_table((*header, "Peer: cold compile, run, memory", "Ratio"), rows(sys.argv[1:]))
