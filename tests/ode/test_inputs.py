"""Times, shapes and arguments as users hold them, and the messages for those that are wrong."""

import math

import numpy as np
import pandas as pd
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
import xarray as xr
from scipy import sparse
from scipy.linalg import expm

import pymc_probnum as pmp
from tests.support import (
    PYTHON,
    TIGHT,
    assert_gradient_matches_differences,
    decay,
    fitzhugh_nagumo,
    value,
    value_and_jacobian,
)


@pytest.mark.parametrize("method", [TIGHT, pmp.RK4(step=0.003)], ids=repr)
@pytest.mark.parametrize("times", [[0, 1, 2], [0, 0, 0.5, 0.5, 1], [2, 0.5, 1, 0.5], [0, 0]])
def test_one_row_for_each_time_in_the_callers_order(times, method):
    def solve(x):
        return pmp.ODE(decay, x[0], times, args=(x[1],), method=method).solve()

    solution, jacobian = value_and_jacobian(solve, [2, 0.5])
    times, at_start = np.array(times), np.equal(times, 0)
    factor = np.exp(-0.5 * times)
    np.testing.assert_allclose(solution, 2 * factor, rtol=1e-9)
    np.testing.assert_allclose(jacobian, np.c_[factor, -2 * times * factor], rtol=1e-8)
    assert (solution[at_start] == 2).all()
    assert (jacobian[at_start] == [1, 0]).all()


@pytest.mark.parametrize(
    "times",
    [
        range(3),
        (0, 1, 2),
        np.arange(3, dtype="uint8"),
        np.arange(3.0)[:, None],
        pd.Series([0, 1, 2], index=[7, 5, 3], dtype="Int64"),
        pd.Index([0, 1, 2]),
        xr.DataArray([0, 1, 2], dims="time"),
    ],
    ids=lambda times: type(times).__name__,
)
def test_times_of_any_type(times):
    solution = value(pmp.ODE(decay, 2, times, args=(0.5,), method=TIGHT).solve())
    np.testing.assert_allclose(solution, 2 * np.exp(-0.5 * np.arange(3)), rtol=1e-9)


def test_no_times_give_no_rows():
    assert value(pmp.ODE(decay, [1, 2], [], args=(0.5,)).solve()).shape == (0, 2)


@pytest.mark.parametrize(
    ("y0", "rhs"),
    [
        (2.0, decay),
        (2, lambda t, y, k: [-k * y]),
        ([2.0], lambda t, y, k: -k * y[0]),
        ([2.0, 3], lambda t, y, k: (-k * y[0], -k * y[1])),
        ([2.0, 3], lambda t, y, k: np.array([-k * y[0], -k * y[1]])),
        ([2.0, 3, 4], lambda t, y, k: [-k * y[0], -k * y[1:]]),
        ([[1, 2, 3], [4, 5, 6]], decay),
        ([[1, 2, 3], [4, 5, 6]], lambda t, y, k: [-k * y[0], -k * y[1]]),
        (pd.Series([1, 2], index=["prey", "predator"]), decay),
    ],
)
def test_states_of_any_shape(y0, rhs):
    start = pytensor.shared(np.array(y0, float))
    solution = pmp.ODE(rhs, start, [1, 2], args=(0.5,), method=TIGHT).solve()
    exact = np.multiply.outer(np.exp([-0.5, -1]), np.asarray(y0))
    np.testing.assert_allclose(value(solution), exact, rtol=1e-9, strict=True)
    np.testing.assert_allclose(value(pmp.ODE(rhs, y0, [1, 2], args=0.5).solve()), exact, rtol=1e-5)
    gradient = value(pt.grad(solution[0].sum(), start))
    np.testing.assert_allclose(
        gradient, np.full(np.shape(y0), np.exp(-0.5)), rtol=1e-8, strict=True
    )


def test_arguments_of_any_shape():
    def rhs(t, y, rate, source, matrix):
        return rate * (matrix @ y) + source[:2] * source[2]

    def solve(x):
        args = (x[0], x[1:4], x[4:].reshape((2, 2)))
        return pmp.ODE(rhs, [1, 2], [0.5, 1], args=args, method=TIGHT).solve()

    assert_gradient_matches_differences(solve, [0.7, 1, 2, 3, -1, 0.5, 0.2, -2])


def test_arguments_that_are_not_numbers_pass_through():
    def rhs(t, y, options, name, n, matrix):
        return [-options[name] * (matrix @ y)[i] for i in range(n)]

    k, matrix = pytensor.shared(0.5), pd.DataFrame([[1, 3], [0, 1]])
    ode = pmp.ODE(rhs, [1, 1], [1], args=({"k; x": k}, "k; x", 2, matrix), method=TIGHT)
    np.testing.assert_allclose(value(ode.solve())[0], expm(-0.5 * matrix.values) @ [1, 1], 1e-9)


@pytest.mark.parametrize("n", [4, 60])
def test_sparse_matrices(n):
    laplacian = sparse.diags_array([1.0, -2.0, 1.0], offsets=[-1, 0, 1], shape=(n, n)).tocsr()
    y0 = np.sin(np.arange(n))

    def solve(x):
        return pmp.ODE(
            lambda t, y, a: x[0] * (a @ y), y0, [1], args=(laplacian,), method=TIGHT
        ).solve()

    np.testing.assert_allclose(value(solve([1.0]))[0], expm(laplacian.toarray()) @ y0, atol=1e-9)
    assert_gradient_matches_differences(solve, [1.0])


def test_inputs_whose_shapes_are_not_declared():
    theta, y0, times = pt.vector(), pt.vector(), pt.vector()

    def rhs(t, y, p):
        u, v = y
        return [-p[0] * u, -p.sum() * v]

    solution = pmp.ODE(rhs, y0, times, args=(theta,), method=TIGHT).solve()
    f = pytensor.function([theta, y0, times], [solution, pt.grad(solution[-1, 1], theta)])
    for rates, at in (([1, 2], [1.0]), ([1, 0.5, 0.5], [2.0, 1.0]), ([1, 2], [1.0])):
        exact = np.exp(-np.outer(at, [1, sum(rates)]))
        found, gradient = f(rates, [1, 1], at)
        np.testing.assert_allclose(found, exact, rtol=1e-8)
        np.testing.assert_allclose(gradient, [-exact[-1, 1]] * len(rates), rtol=1e-8)


def test_variables_with_dims_unpack():
    with pm.Model(coords={"name": list("abc"), "state": list("vw")}):
        theta, y0 = pm.Normal("theta", [0.2, 0.2, 3], dims="name"), pm.Normal("y0", dims="state")
        ode = pmp.ODE(lambda t, z, p: fitzhugh_nagumo(t, z, *p), y0, [1], args=(theta,))
    assert ode.diagnose().ok


def test_closures_become_inputs():
    with pm.Model() as model:
        k, scale = pm.Normal("k"), pm.Data("scale", 2.0)
        ode = pmp.ODE(lambda t, y: -pt.exp(k) * scale * y, 2, [1], method=TIGHT)
        pm.Potential("log_y", pt.log(ode.solve()[0]))
    gradient = model.compile_fn(model.dlogp(), mode=PYTHON)
    np.testing.assert_allclose(gradient({"k": 0.0}), [-2], rtol=1e-8)
    pm.set_data({"scale": 3.0}, model=model)
    np.testing.assert_allclose(gradient({"k": 0.0}), [-3], rtol=1e-8)


@pytest.mark.parametrize("method", [TIGHT, pmp.Rosenbrock(1e-10), pmp.RK4(step=0.007)], ids=repr)
def test_gradients_of_times(method):
    def solve(x):
        return pmp.ODE(lambda t, y: pt.cos(2 * t), 0, x[1:], t0=x[0], method=method).solve()

    expected = np.c_[[-1, -1, -1], np.diag(np.cos([0.6, 2.4, 0]))]
    np.testing.assert_allclose(value_and_jacobian(solve, [0, 0.3, 1.2, 0])[1], expected, atol=1e-7)


def test_float32_is_solved_in_float64():
    with pytensor.config.change_flags(floatX="float32"):
        k = pt.scalar()
        solution = pmp.ODE(lambda t, y: -0.1 * k * y, 2, [1], method=TIGHT).solve()
        found, gradient = pytensor.function([k], [solution, pt.grad(solution[0], k)])(5)
        with pm.Model():
            ode = pmp.ODE(decay, 2, [1, 2], args=(pm.LogNormal("k"),), method=pmp.RK4(step=0.25))
            pmp.InflatedNormal("y", ode, sigma=0.01, observed=2 * np.exp([-0.5, -1]))
            idata = pm.sample(
                100, tune=200, chains=1, nuts_sampler="pymc", random_seed=1, quiet=True
            )
    assert found.dtype == solution.dtype
    np.testing.assert_allclose([found[0], gradient], np.exp(-0.5) * np.array([2, -0.2]), rtol=1e-7)
    assert idata.posterior["k"].mean() == pytest.approx(0.5, abs=0.01)


def test_a_hessian_says_what_is_missing():
    k = pt.scalar()
    with pytest.raises(NotImplementedError, match="second derivative"):
        pt.grad(pt.grad(pmp.ODE(decay, 2, [1], args=(k,)).solve()[0], k), k)


def with_if(t, y):
    return -y if y > 0 else y


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"times": [1, -1]}, "`times`.*before t0.*as `t0`"),
        ({"times": [1, np.nan]}, "`times`.*nan at position 1.*Drop"),
        ({"times": pd.date_range("2020", periods=2)}, "`times` holds dates.*timedelta64"),
        ({"times": pd.date_range("2020", periods=2, tz="UTC")}, "`times` holds dates"),
        ({"times": ["2020-01-01"]}, "`times` must hold numbers"),
        ({"times": np.ones((2, 2))}, "`times`.*vector"),
        ({"t0": [0, 1]}, "`t0`.*one number"),
        ({"y0": [1, np.nan]}, "`y0`.*finite"),
        ({"y0": [1, 2], "rhs": lambda t, y: [y[0]]}, r"returned shape \(\).*\(2,\)"),
        ({"y0": [1, 2], "rhs": lambda t, y: [y[0], y[2]]}, "index|Index"),
        ({"y0": np.ones((2, 3)), "rhs": lambda t, y: y.T}, r"returned shape \(3, 2\)"),
        ({"rhs": lambda y, t, p: -p * y, "args": (1,)}, r"Write rhs\(t, y, \*args\)"),
        ({"rhs": with_if}, "pt.switch"),
        ({"rhs": lambda t, y: math.exp(y)}, "pt.exp for math.exp"),
        ({"rhs": lambda t, y: None}, "lack a `return`"),
        ({"rhs": decay}, "0 args.*missing"),
        ({"method": "RK45"}, "method object"),
        ({"method": pmp.RK4}, "method object"),
        ({"method": pmp.RK4(step=1e-10)}, "limit is 100,000,000"),
        ({"method": pmp.RK4(grid=[0, 0.5])}, "`grid`.*Extend"),
        ({"method": pmp.Tsit5(atol=[1, 1])}, "`atol`.*each of 1 states"),
        ({"method": pmp.Rosenbrock(), "y0": np.ones(200_001)}, "200001 states.*200,000"),
        ({"jumps": ([-1], [1])}, "`jumps`.*before t0"),
        ({"jumps": ([0.1, 0.2], [1, 1]), "y0": [1, 2]}, r"`jumps`.*\(2, 2\) is needed"),
        ({"jumps": [0.1]}, r"\(times, increments\)"),
    ],
)
def test_misuse_raises_when_the_model_is_built(change, message):
    with pytest.raises((TypeError, ValueError), match=message):
        pmp.ODE(**{"rhs": lambda t, y: -y, "y0": 1, "times": [1]} | change)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: pmp.RK4(step=0), "`step` is 0.*positive"),
        (lambda: pmp.RK4(), "a step or a grid"),
        (lambda: pmp.RK4([0, 0.5, 1][1:]), r"RK4\(grid=nodes\)"),
        (lambda: pmp.RK4(grid=[0, np.nan]), "finite"),
        (lambda: pmp.Tsit5(rtol=0), "`rtol`"),
    ],
)
def test_bad_methods(make, message):
    with pytest.raises(ValueError, match=message):
        make()
