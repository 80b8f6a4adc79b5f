import json
from functools import cache
from itertools import product

import numpy as np
import pytensor.tensor as pt
import pytest
from scipy.linalg import expm

import pymc_probnum as pmp
from benchmarks.problems import HIRES, ROBER
from pymc_probnum.ode.methods import bezier, tableaus
from tests.support import (
    FIXED,
    assert_gradient_matches_differences,
    decay,
    fitzhugh_nagumo,
    reference,
    value,
)

ADAPTIVE = [pmp.Tsit5, pmp.Vern9, pmp.Rosenbrock]
THETA = (0.2, 0.2, 3.0)
OFF_GRID = np.array([0.37, 1.0, np.sqrt(2), 2.0])


def forced_pendulum(t, y, xp=pt):
    return [y[1], xp.cos(2 * t) - xp.sin(y[0])]


@pytest.mark.parametrize("uniform", [True, False])
@pytest.mark.parametrize("kind", FIXED)
def test_fitted_order_on_and_between_nodes(kind, uniform):
    exact = reference(lambda t, y: forced_pendulum(t, y, np), [1, 0], OFF_GRID)
    counts, errors = [40, 80, 160], []
    for n in counts:
        method = kind(step=2 / n) if uniform else kind(grid=2 * np.linspace(0, 1, n + 1) ** 1.3)
        solution = value(pmp.ODE(forced_pendulum, [1, 0], OFF_GRID, method=method).solve())
        errors.append(np.linalg.norm(solution - exact))
    assert -np.polyfit(np.log(counts), np.log(errors), 1)[0] == pytest.approx(kind.order, abs=0.15)


@pytest.mark.parametrize(
    ("kind", "growth"),
    [
        (pmp.Euler, lambda x: 1 + x),
        (pmp.Heun, lambda x: 1 + x + x**2 / 2),
        (pmp.RK4, lambda x: 1 + x + x**2 / 2 + x**3 / 6 + x**4 / 24),
        (pmp.ImplicitEuler, lambda x: 1 / (1 - x)),
        (pmp.ImplicitMidpoint, lambda x: (1 + x / 2) / (1 - x / 2)),
    ],
)
def test_decay_follows_the_stability_function(kind, growth):
    solution = value(pmp.ODE(decay, 2, [1, 1.1], args=(0.5,), method=kind(step=0.25)).solve())
    np.testing.assert_allclose(
        solution, 2 * growth(-0.125) ** 4 * np.array([1, growth(-0.05)]), 1e-13
    )


@cache
def rooted_trees(order):
    """Each tree is the sorted tuple of its subtrees, and is a smaller tree with one grafted on."""
    pairs = (x for n in range(1, order) for x in product(rooted_trees(n), rooted_trees(order - n)))
    return {tuple(sorted([*stock, graft])) for stock, graft in pairs} or {()}


def order_defect(order, b, single, branching):
    """Rosenbrock methods use another matrix, `single`, below a node with one child."""

    def size(tree):
        return 1 + sum(map(size, tree))

    def density(tree):
        return size(tree) * np.prod([density(child) for child in tree])

    def weight(tree):
        matrix = single if len(tree) == 1 else branching
        return np.prod([np.ones(len(b)), *(matrix @ weight(child) for child in tree)], axis=0)

    return max(abs(b @ weight(tree) - 1 / density(tree)) for tree in rooted_trees(order))


def square(rows):
    return np.array([[*row, *[0] * (len(rows) - len(row))] for row in rows], float)


def test_all_rooted_trees_are_found():
    assert [len(rooted_trees(n)) for n in range(1, 10)] == [1, 1, 2, 4, 9, 20, 48, 115, 286]


@pytest.mark.parametrize(("kind", "least_defect"), [(pmp.Tsit5, 1e-5), (pmp.Vern9, 1e-7)])
def test_a_pair_meets_the_order_conditions(kind, least_defect):
    tableau, top = kind.formula.tableau, kind.order
    a, b = square(tableau.a), np.array([*tableau.b, 0])
    embedded = b - np.pad(tableau.error, (0, len(b) - len(tableau.error)))
    assert max(order_defect(order, b, a, a) for order in range(1, top + 1)) < 1e-13
    assert max(order_defect(order, embedded, a, a) for order in range(1, top)) < 1e-13
    assert order_defect(top, embedded, a, a) > least_defect


@pytest.mark.parametrize("share", [0.2, 0.5, 0.9])
def test_verners_dense_output_is_of_order_six(share):
    a, b = square(tableaus.VERN9.a), np.array([*tableaus.VERN9.b, 0])
    first, last = np.eye(17)[[0, -1]] / 7
    weights = np.array(bezier.point(7, share)) @ [0 * b, first, *tableaus.VERN9.dense, b - last, b]
    assert max(order_defect(n, weights / share, a / share, a / share) for n in range(1, 7)) < 1e-9


@pytest.mark.parametrize("kind", [pmp.Vern9, pmp.Auto])
def test_the_ninth_order_takes_few_steps_at_a_tight_tolerance(kind):
    tolerances, steps = [1e-9, 1e-11, 1e-13], []
    for rtol in tolerances:
        ode = pmp.ODE(lambda t, y: [y[1], -y[0]], [0, 1], [200], method=kind(rtol, rtol))
        np.testing.assert_allclose(value(ode.solve())[0, 0], np.sin(200), atol=100 * rtol)
        steps.append(ode.diagnose().steps)
    assert -1 / np.polyfit(np.log(tolerances), np.log(steps), 1)[0] == pytest.approx(9, abs=0.5)


def test_rosenbrock_meets_the_order_conditions_and_is_l_stable():
    gamma = np.linalg.inv(np.eye(8) / tableaus.RODAS_GAMMA - square(tableaus.RODAS_COUPLING))
    alpha = square(tableaus.RODAS_A) @ gamma
    b, embedded, beta = alpha[-1] + gamma[-1], alpha[-1], alpha + gamma
    assert max(order_defect(order, b, beta, alpha) for order in range(1, 6)) < 1e-12
    assert max(order_defect(order, embedded, beta, alpha) for order in range(1, 5)) < 1e-12
    np.testing.assert_allclose(alpha.sum(1), tableaus.RODAS_C, atol=1e-12)
    np.testing.assert_allclose(gamma.sum(1), tableaus.RODAS_D, atol=1e-12)

    def growth(z):
        return abs(1 + z * b @ np.linalg.solve(np.eye(8) - z * beta, np.ones(8)))

    assert max(growth(1j * y) for y in np.logspace(-2, 6, 200)) < 1 + 1e-10
    assert growth(-1e10) < 1e-7


@pytest.mark.parametrize("share", [0.2, 0.5, 0.9])
def test_dense_outputs_meet_the_order_conditions(share):
    weights = np.array(bezier.point(4, share))
    a, b = square(tableaus.TSIT5.a), np.array([*tableaus.TSIT5.b, 0])
    first, last = np.eye(7)[[0, -1]] / 4
    explicit = weights @ [0 * b, first, *tableaus.TSIT5.dense, b - last, b], a, a
    gamma = np.linalg.inv(np.eye(8) / tableaus.RODAS_GAMMA - square(tableaus.RODAS_COUPLING))
    alpha = square(tableaus.RODAS_A) @ gamma
    dense = share * (alpha[-1] + gamma[-1]) + weights[1:4] @ tableaus.RODAS_DENSE @ gamma
    for b, single, branching in (explicit, (dense, alpha + gamma, alpha)):
        scaled = b / share, single / share, branching / share
        assert max(order_defect(order, *scaled) for order in range(1, 5)) < 1e-10


@pytest.mark.parametrize("kind", [pmp.Heun, pmp.Tsit5])
def test_each_level_is_finer_by_the_order(kind):
    method = pmp.Heun(grid=np.linspace(0, 1, 41) ** 1.2 * 20) if kind is pmp.Heun else kind(1e-5)
    ode = pmp.ODE(lambda t, y: [y[1], -y[0]], [0, 1], [20], method=method)
    levels = np.array([1, 2, 3])
    errors = [
        np.hypot(*value(ode.at_level(i).solve())[0] - [np.sin(20), np.cos(20)]) for i in levels
    ]
    assert -np.polyfit(levels, np.log2(errors), 1)[0] == pytest.approx(kind.order, abs=0.3)


@pytest.mark.parametrize("kind", ADAPTIVE)
def test_error_follows_the_tolerance(kind):
    times, tolerances = np.arange(1, 21), np.array([1e-4, 1e-6, 1e-8, 1e-10])
    exact = reference(fitzhugh_nagumo, [-1, 1], times, THETA)
    odes = [
        pmp.ODE(fitzhugh_nagumo, [-1, 1], times, args=THETA, method=kind(r)) for r in tolerances
    ]
    errors = np.array([abs(value(ode.solve()) - exact).max() for ode in odes])
    assert (errors < 30 * tolerances).all()
    assert np.polyfit(np.log(tolerances), np.log(errors), 1)[0] == pytest.approx(1, abs=0.2)


@pytest.mark.parametrize("unit", [1e-12, 1e9])
def test_default_tolerance_suits_any_unit(unit):
    solution = value(pmp.ODE(decay, 2 * unit, [1, 20], args=(0.5,)).solve())
    np.testing.assert_allclose(solution, 2 * unit * np.exp([-0.5, -10]), rtol=1e-5)


def test_tolerances_may_differ_by_state():
    def errors(atol):
        method = pmp.Tsit5(rtol=1e-13, atol=atol)
        ode = pmp.ODE(lambda t, y: [-y[0], pt.cos(40 * t)], [1, 0], [3], method=method)
        return abs(value(ode.solve())[0] - [np.exp(-3), np.sin(120) / 40])

    assert errors([1e-10, 1e-10])[1] < 1e-9 < 1e-6 < errors([1e-10, 1e-1])[1]


@pytest.mark.parametrize(
    "method",
    [*(kind(step=0.07) for kind in FIXED), *(x(1e-10) for x in ADAPTIVE)],
    ids=repr,
)
def test_gradients_of_everything_match_differences(method):
    def solve(x):
        def rhs(t, z, a, b, c):
            return pt.stack(fitzhugh_nagumo(t, z, a, b, c)) + x[3] * pt.sin(3 * t)

        jumps = ([x[9]], [[x[10], 0]])
        return pmp.ODE(
            rhs, x[4:6], x[6:9], args=tuple(x[:3]), t0=x[11], jumps=jumps, method=method
        ).solve()

    assert_gradient_matches_differences(
        solve, [0.2, 0.3, 3, 0.4, -1, 1, 2, 0.5, 1.2, 0.83, 0.3, 0.1]
    )


@pytest.mark.parametrize(
    ("problem", "step"), [(ROBER, 1e-3), (HIRES, 2e-6)], ids=["ROBER", "HIRES"]
)
def test_stiff_test_set(problem, step, shared_data):
    published = json.loads((shared_data / "stiff" / "reference.json").read_text())[
        problem.name.lower()
    ]
    method = pmp.Rosenbrock(rtol=1e-11, atol=1e-11 * problem.atol_per_rtol)

    def relative(x):
        args = (problem.theta * pt.exp(x),)
        ode = pmp.ODE(
            problem.field(pt), published["y0"], [published["t1"]], args=args, method=method
        )
        return ode.solve()[0] / published["y_ref"]

    np.testing.assert_allclose(value(relative(np.zeros(len(problem.theta)))), 1, rtol=1e-6)
    assert_gradient_matches_differences(
        relative, np.zeros(len(problem.theta)), rtol=1e-5, step=step
    )


@pytest.mark.parametrize("n", [3, 7, 15, 40])
def test_linear_systems_that_need_pivots(n):
    rng = np.random.default_rng(n)
    skew = 30 * rng.normal(size=(n, n))
    matrix, y0 = skew - skew.T - np.eye(n), rng.normal(size=n)

    def solve(y0, method, scale=1.0):
        return pmp.ODE(lambda t, y: scale * matrix @ y, y0, [0.5], method=method).solve()[0]

    stepped = np.linalg.matrix_power(np.linalg.inv(np.eye(n) - 0.25 * matrix), 2) @ y0
    np.testing.assert_allclose(value(solve(y0, pmp.ImplicitEuler(0.25))), stepped, atol=1e-12)
    exact = expm(0.5 * matrix) @ y0
    np.testing.assert_allclose(value(solve(y0, pmp.Rosenbrock(1e-9))), exact, atol=1e-6)
    assert_gradient_matches_differences(
        lambda x: solve(x[1:], pmp.ImplicitEuler(0.25), x[0]), [1, *y0]
    )
