"""One problem's log-density and gradient, by this library and by each peer.

JAX peers are jitted whole and called directly, without PyMC's overhead.
"""

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import optimistix
import pymc as pm
import pytensor
import pytensor.tensor as pt
from probdiffeq import ivpsolve, probdiffeq
from pytensor.compile.mode import Mode

import pymc_probnum as pmp
from pymc_probnum.noise.process import DEFAULT_MEMORY, MIN_INTERVALS

from .problems import PRIOR_SD, Problem

jax.config.update("jax_enable_x64", True)

type Call = Callable[[], Any]

PYTHON = Mode("py", None)
STIFF_SOLVERS = {
    f"{solver.__name__}, {name}": solver(
        root_finder=diffrax.with_stepsize_controller_tols(finder)()
    )
    for solver in (diffrax.Kvaerno4, diffrax.Kvaerno5)
    for name, finder in (("chord", diffrax.VeryChord), ("Newton", optimistix.Newton))
}


def ode(problem: Problem, theta: Any, method: Any) -> pmp.ODE:
    return pmp.ODE(problem.field(pt), problem.y0, problem.times, args=(theta,), method=method)


def model(problem: Problem, solver: Any, use: str = "solve") -> pm.Model:
    """`solver` is one of our methods, or a function from the parameters to the solution."""
    with pm.Model() as built:
        theta = pm.LogNormal("theta", np.log(problem.theta), PRIOR_SD, initval=problem.theta)
        if callable(solver):
            pm.Normal("y", solver(theta), problem.sigma, observed=problem.data)
        elif use == "InflatedNormal":
            pmp.InflatedNormal(
                "y", ode(problem, theta, solver), sigma=problem.sigma, observed=problem.data
            )
        else:
            forward = ode(problem, theta, solver)
            mean = forward.solve() if use == "solve" else pmp.RandomSolution("z", forward)
            pm.Normal("y", mean, problem.sigma, observed=problem.data)
    return built


def compiled(built: pm.Model) -> Call:
    """The function that PyMC's NUTS calls."""
    point = built.initial_point()
    function = built.logp_dlogp_function(ravel_inputs=True, initial_point=point, trust_input=True)
    return partial(function._pytensor_function, np.concatenate([x.ravel() for x in point.values()]))


def our_error(problem: Problem, method: Any) -> float:
    solution = ode(problem, problem.theta, method).solve()
    return problem.error(solution.eval(mode=PYTHON))


def matched(problem: Problem, kind: type, error: float) -> Any:
    """Our method at the loosest tolerance that is at least as accurate, and so is the next."""
    exponents = np.arange(min(round(4 * np.log10(error)) + 6, -8), -56, -1) / 4
    methods = (kind(rtol=rtol, atol=rtol * problem.atol_per_rtol) for rtol in 10**exponents)
    for pair in pairwise((method, our_error(problem, method)) for method in methods):
        if max(pair[0][1], pair[1][1]) <= error:
            return pair[0][0]
    raise RuntimeError(f"{kind.__name__} cannot reach an error of {error:.1e}.")


def jax_field(problem: Problem) -> Callable:
    return lambda t, y, theta: jnp.asarray(problem.rhs(jnp, t, y, theta))


def jax_gradient(logp: Callable, point: Any, forward_mode: bool = False) -> Call:
    twice = jax.jacfwd(lambda x: (logp(x),) * 2, has_aux=True)
    function, x = jax.jit(twice if forward_mode else jax.value_and_grad(logp)), jnp.asarray(point)
    return lambda: function(x)[1].block_until_ready()


def jax_posterior(problem: Problem, log_likelihood: Callable, forward_mode: bool = False) -> Call:
    centre = np.log(problem.theta)

    def logp(x):
        return log_likelihood(jnp.exp(x)) - 0.5 * jnp.sum(((x - centre) / PRIOR_SD) ** 2)

    return jax_gradient(logp, centre, forward_mode)


def gaussian(problem: Problem, solve: Callable) -> Callable:
    return lambda theta: -0.5 * jnp.sum(((solve(theta) - problem.data) / problem.sigma) ** 2)


def diffrax_solver(
    problem: Problem,
    solver: Any,
    rtol: float | None,
    step: float | None = None,
    forward_mode: bool = False,
) -> Callable:
    """Reverse mode gets a checkpoint for every step, so that it recomputes nothing."""
    controller = diffrax.ConstantStepSize()
    if rtol is not None:
        tuning = {"pcoeff": 0.3, "icoeff": 0.4} if problem.stiff else {}
        controller = diffrax.PIDController(rtol, rtol * problem.atol_per_rtol, **tuning)

    def run(theta, max_steps, adjoint):
        return diffrax.diffeqsolve(
            diffrax.ODETerm(jax_field(problem)),
            solver,
            0.0,
            problem.times[-1],
            step,
            jnp.asarray(problem.y0),
            theta,
            saveat=diffrax.SaveAt(ts=problem.times),
            stepsize_controller=controller,
            adjoint=adjoint,
            max_steps=max_steps,
            throw=False,
        )

    if forward_mode:
        return lambda theta: run(theta, 100_000, diffrax.ForwardMode()).ys
    steps = (
        int(run(jnp.asarray(problem.theta), 100_000, diffrax.ForwardMode()).stats["num_steps"])
        * 5
        // 4
    )
    return lambda theta: run(theta, steps, diffrax.RecursiveCheckpointAdjoint(steps)).ys


def diffrax_like(problem: Problem, method: Any, differentiated: bool = True) -> Callable:
    """diffrax's counterpart of one of our methods, with the same step or tolerance."""
    solver = {
        pmp.Euler: diffrax.Euler(),
        pmp.Heun: diffrax.Heun(),
        pmp.ImplicitEuler: diffrax.ImplicitEuler(root_finder=optimistix.Newton(1e-6, 1e-6)),
        pmp.Tsit5: diffrax.Tsit5(),
        pmp.Rosenbrock: STIFF_SOLVERS["Kvaerno4, chord"],
    }[type(method)]
    rtol, step = getattr(method, "rtol", None), getattr(method, "step", None)
    return diffrax_solver(problem, solver, rtol, step, forward_mode=not differentiated)


def diffrax_modes(problem: Problem, *settings: Any) -> tuple[dict[str, Call], float]:
    """Both differentiation modes (forward only for few parameters), and the solution's error."""
    calls = {}
    for mode in ("reverse", "forward")[: 1 + (len(problem.theta) <= 30)]:
        solve = diffrax_solver(problem, *settings, forward_mode=mode == "forward")
        calls[mode] = jax_posterior(problem, gaussian(problem, solve), mode == "forward")
    return calls, problem.error(jax.jit(solve)(problem.theta))


def rk4_step(f: Callable, h: float, y: Any) -> Any:
    k1 = f(y)
    k2 = f(y + h / 2 * k1)
    k3 = f(y + h / 2 * k2)
    return y + h / 6 * (k1 + 2 * k2 + 2 * k3 + f(y + h * k3))


def rk4_with_error(f: Callable, h: float, y: Any) -> tuple[Any, Any, Any]:
    """The step, its estimated error, and that error's next term."""
    result = rk4_step(f, h, y)
    error = (rk4_step(f, h / 2, rk4_step(f, h / 2, y)) - result) * 16 / 15
    return result, error, h * (f(result + error) - f(result))


def with_default_noise(result: Any, error: Any, next_term: Any, zeta: Any) -> Any:
    first, second = zeta / jnp.sqrt(1 + (zeta / 10) ** 2)
    return result + (1 + 0.1 * first) * error + 0.2 * second * next_term


def noise_basis(n_steps: int) -> np.ndarray:
    """From standard normal variables, to the default noise process at each step."""
    knots = np.linspace(0, 1, MIN_INTERVALS + 1)
    root = np.linalg.cholesky(np.exp(-abs(knots[:, None] - knots) / DEFAULT_MEMORY))
    return np.array([np.interp((np.arange(n_steps) + 0.5) / n_steps, knots, x) for x in root.T])


def _observed_steps(problem: Problem, step: float) -> np.ndarray:
    return np.round(problem.times / step).astype(int) - 1


def lax_scan_rk4(problem: Problem, step: float) -> Callable:
    def solve(theta):
        def advance(y, _):
            return (rk4_step(lambda y: jax_field(problem)(0.0, y, theta), step, y),) * 2

        rows = _observed_steps(problem, step)
        return jax.lax.scan(advance, jnp.asarray(problem.y0), length=rows[-1] + 1)[1][rows]

    return solve


def lax_scan_randomised(problem: Problem, step: float) -> Call:
    """The gradient of RK4 under the default noise, with no step tested for its length."""
    rows, k = _observed_steps(problem, step), len(problem.theta)
    basis, centre = noise_basis(rows[-1] + 1), np.log(problem.theta)

    def solve(x):
        def advance(y, zeta):
            stepped = rk4_with_error(lambda y: jax_field(problem)(0.0, y, theta), step, y)
            return (with_default_noise(*stepped, zeta),) * 2

        theta, zetas = jnp.exp(x[:k]), basis.T @ x[k:].reshape(-1, 2)
        return jax.lax.scan(advance, jnp.asarray(problem.y0), zetas)[1][rows]

    def logp(x):
        return (
            gaussian(problem, solve)(x)
            - jnp.sum(((x[:k] - centre) / PRIOR_SD) ** 2) / 2
            - x[k:] @ x[k:] / 2
        )

    return jax_gradient(logp, np.r_[centre, np.zeros(2 * len(basis))])


def pytensor_scan_rk4(problem: Problem, step: float) -> Callable:
    def solve(theta):
        def advance(y, theta):
            return rk4_step(lambda y: pt.stack(problem.rhs(pt, 0.0, y, theta)), step, y)

        rows = _observed_steps(problem, step)
        path = pytensor.scan(
            advance, None, pt.constant(problem.y0), theta, int(rows[-1]) + 1, return_updates=False
        )
        return path[rows]

    return solve


def pymc_ode(problem: Problem) -> Callable:
    equation = pm.ode.DifferentialEquation(
        lambda y, t, theta: problem.rhs(pt, t, y, theta),
        problem.times,
        n_states=len(problem.y0),
        n_theta=len(problem.theta),
    )
    return lambda theta: equation(y0=problem.y0, theta=theta)


def probdiffeq_likelihood(problem: Problem, step: float, isotropic: bool) -> Callable:
    """The first-order solver's marginal likelihood. Nodes with no data get a vast noise."""
    rows = _observed_steps(problem, step) + 1
    grid = np.arange(rows[-1] + 1) * step
    data, sd = np.zeros((len(grid), len(problem.y0))), np.full((len(grid), len(problem.y0)), 1e6)
    data[rows], sd[rows] = problem.data, problem.sigma
    space = (
        probdiffeq.state_space_model_isotropic if isotropic else probdiffeq.state_space_model_dense
    )()
    triangular = partial(jax.scipy.linalg.solve_triangular, lower=False)
    loss = probdiffeq.loss_lml_timeseries(average_pdfs=False, solve_triu=triangular)

    def log_likelihood(theta):
        y0, field = jnp.asarray(problem.y0), jax_field(problem)
        equation = probdiffeq.ode(lambda y, /, *, t: field(t, y, theta))
        solver = probdiffeq.solver(
            strategy=probdiffeq.strategy_smoother_fixedinterval(),
            constraint=space.constraint_ode_ts0(equation),
        )
        prior = space.prior_wiener_integrated([y0, field(0.0, y0, theta)], is_exact=False)
        solution = ivpsolve.solve_fixed_grid(solver=solver)(prior, grid=grid)
        posterior = solution.solution_full
        return loss(data, posterior=posterior, std=sd[:, 0] if isotropic else sd)

    return log_likelihood
