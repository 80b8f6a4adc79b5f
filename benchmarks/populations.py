"""Many solves at once: a hierarchical model's subjects, and a randomised ensemble.

Run `python -m benchmarks.populations`.
"""

from collections.abc import Iterator
from functools import partial

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import pymc as pm
import pytensor.tensor as pt

import pymc_probnum as pmp
from pymc_probnum.ode.methods.implicit import DEFECT_WEIGHTS, RADAU_NODES

from . import contestants as c
from .problems import FITZHUGH_NAGUMO
from .timing import duration, print_table, race, ratio

DOSE, SIGMA = 4.5, 0.7
CENTRE = np.array([0.47, -2.45, -0.77])  # logarithms of ka, ke and the volume, as in Theophylline
SAMPLES = np.array([0, 0.25, 0.5, 1, 2, 3.5, 5, 7, 9, 12, 24])
MEMBERS, STEP, N_STEPS = 500, 0.025, 200  # too short a step to be split, which `vmap` cannot do


def absorption(t, y, p):
    return [-p[0] * y[0], p[0] * y[0] / p[2] - p[1] * y[1]]


class Trial:
    """A one-compartment study in which each subject has its own parameters and times."""

    def __init__(self, n_subjects: int) -> None:
        rng = np.random.default_rng(0)
        self.logs = CENTRE + rng.normal(0, [0.6, 0.1, 0.2], (n_subjects, 3))
        self.times = SAMPLES * rng.uniform(0.9, 1.1, (n_subjects, len(SAMPLES)))
        ka, ke, volume = np.exp(self.logs).T[..., None]
        height = DOSE * ka / (volume * (ka - ke))
        self.exact = height * (np.exp(-ke * self.times) - np.exp(-ka * self.times))
        self.data = rng.normal(self.exact, SIGMA)

    def error(self, solution) -> float:
        return abs(np.reshape(solution, self.exact.shape) - self.exact).max() / self.exact.max()

    def solution(self, logs, rtol: float):
        n = len(self.times)
        return pmp.ODE.batch(
            absorption,
            np.tile([DOSE, 0], (n, 1)),
            self.times.ravel(),
            subject=np.arange(n).repeat(len(SAMPLES)),
            args=(pt.exp(logs),),
            method=pmp.Tsit5(rtol, rtol),
        ).solve()[:, 1]

    def model(self, rtol: float) -> pm.Model:
        with pm.Model() as model:
            centre = pm.Normal("centre", CENTRE)
            logs = pm.Normal("logs", centre, 0.5, shape=self.logs.shape, initval=self.logs)
            pm.Normal("y", self.solution(logs, rtol), SIGMA, observed=self.data.ravel())
        return model

    def matched_tolerance(self, error: float) -> float:
        tolerances = 10.0 ** np.arange(-4, -12, -0.25)
        solutions = (self.solution(self.logs, rtol).eval(mode=c.PYTHON) for rtol in tolerances)
        return next(r for r, x in zip(tolerances, solutions, strict=True) if self.error(x) <= error)

    def peers(self) -> tuple[dict[str, c.Call], float]:
        """diffrax under `vmap`. In forward mode each subject needs only three tangents."""

        def solve(adjoint, logs, times):
            return diffrax.diffeqsolve(
                diffrax.ODETerm(lambda t, y, p: jnp.stack(absorption(t, y, p))),
                diffrax.Tsit5(),
                0.0,
                times[-1],
                None,
                jnp.array([DOSE, 0]),
                jnp.exp(logs),
                saveat=diffrax.SaveAt(ts=times),
                stepsize_controller=diffrax.PIDController(1e-6, 1e-6),
                adjoint=adjoint,
                max_steps=96,
                throw=False,
            ).ys[:, 1]

        def gradient(differentiate, adjoint):
            def logp(logs, times, data):
                misfit = jnp.sum(((solve(adjoint, logs, times) - data) / SIGMA) ** 2)
                return (-0.5 * misfit - 2 * jnp.sum((logs - CENTRE) ** 2),) * 2

            each = jax.vmap(differentiate(logp, has_aux=True))
            function, logs = jax.jit(lambda x: each(x, self.times, self.data)), jnp.array(self.logs)
            return lambda: function(logs)[0].block_until_ready()

        calls = {
            "reverse": gradient(jax.grad, diffrax.RecursiveCheckpointAdjoint(96)),
            "forward": gradient(jax.jacfwd, diffrax.ForwardMode()),
        }
        solutions = jax.vmap(lambda *x: solve(diffrax.ForwardMode(), *x))(self.logs, self.times)
        return calls, self.error(solutions)


def our_ensemble(kind: type, noise) -> c.Call:
    times = STEP * np.arange(1, N_STEPS + 1)
    problem = FITZHUGH_NAGUMO
    ode = pmp.ODE(problem.field(pt), problem.y0, times, args=(problem.theta,), method=kind(STEP))
    return pm.compile([], pmp.RandomSolution.dist(ode, noise=noise, size=MEMBERS), random_seed=0)


def jax_ensemble(kind: type, noise) -> c.Call:
    """The same noise, random numbers included. Newton takes three iterations, by Cramer's rule,
    and no step is tested for its length."""
    problem, h = FITZHUGH_NAGUMO, STEP

    def f(z):
        return c.jax_field(problem)(0.0, z, problem.theta)

    def resolvent(z, weight, b):
        (p, q), (r, s) = jnp.eye(2) - weight * jax.jacfwd(f)(z)
        return jnp.stack([s * b[0] - q * b[1], p * b[1] - r * b[0]]) / (p * s - q * r)

    def step_and_error(z):
        if kind is pmp.RK4:
            return c.rk4_with_error(f, h, z)
        result = z
        for _ in range(3):
            result += resolvent(result, h, z + h * f(result) - result)
        change, error = result - z, 0.0
        damped = partial(resolvent, z + 5 / 8 * change, h / 4)
        defects = jnp.stack([h * f(z + node * change) - change for node in RADAU_NODES])
        for weights in DEFECT_WEIGHTS:
            error = damped(error + weights[0] * defects[0] + weights[1] * defects[1])
        error = damped(error)
        return result, error, 3 * (damped(error) - error)

    basis = c.noise_basis(N_STEPS)

    def advance(z, zeta):
        stepped = step_and_error(z)
        if noise.independent:
            return (stepped[0] + noise.scale * h ** (kind.order + 0.5) * zeta,) * 2
        return (c.with_default_noise(*stepped, zeta),) * 2

    @jax.jit
    def ensemble(key):
        if noise.independent:
            zetas = jax.random.normal(key, (MEMBERS, N_STEPS, 2))
        else:
            zetas = (jax.random.normal(key, (MEMBERS, 2, len(basis))) @ basis).mT
        return jax.vmap(lambda zeta: jax.lax.scan(advance, jnp.array(problem.y0), zeta)[1])(zetas)

    key = jax.random.key(0)
    return lambda: ensemble(key).block_until_ready()


def _row(case: str, ours: c.Call, peers: dict[str, c.Call]) -> tuple:
    times = race({"ours": ours, **peers})
    own, best = times.pop("ours"), min(times, key=times.get)
    return case, duration(own), best, duration(times[best]), ratio(times[best] / own)


def rows() -> Iterator[tuple]:
    trial = Trial(200)
    calls, error = trial.peers()
    ours = c.compiled(trial.model(trial.matched_tolerance(error)))
    yield _row("200 subjects, gradient", ours, {f"diffrax, vmap, {k}": v for k, v in calls.items()})
    for kind in (pmp.ImplicitEuler, pmp.RK4):
        for noise in (pmp.LocalErrorNoise(), pmp.AdditiveNoise(0.2)):
            case = f"{MEMBERS} paths, {kind.__name__}, {type(noise).__name__}"
            ours, peer = our_ensemble(kind, noise), jax_ensemble(kind, noise)
            np.testing.assert_allclose(ours()[:, -1].std(0), peer()[:, -1].std(0), rtol=0.2)
            yield _row(case, ours, {"vmap of lax.scan": peer})


if __name__ == "__main__":
    print_table(("Case", "Ours", "Fastest setting of the peer", "Peer", "Ratio"), rows())
