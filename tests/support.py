"""Models and checks that the ODE tests share."""

import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor.compile.mode import Mode
from scipy.integrate import solve_ivp

import pymc_probnum as pmp

# Runs the same kernels as the default backend, without compiling the graph around them.
PYTHON = Mode("py", None)
# Likewise, but a value and its gradient share one solve.
ONE_SOLVE = Mode("py", "fast_compile").including("ode_gradients")
TIGHT = pmp.Tsit5(rtol=1e-11)
FIXED = [pmp.Euler, pmp.Heun, pmp.RK4, pmp.ImplicitEuler, pmp.ImplicitMidpoint]


def decay(t, y, k):
    return -k * y


def fitzhugh_nagumo(t, z, a, b, c):
    v, w = z
    return [c * (v - v**3 / 3 + w), -(v - a + b * w) / c]


def sir(t, y, beta, gamma):
    s, i, _ = y
    return [-beta * s * i, beta * s * i - gamma * i, gamma * i]


def one_compartment(t, y, ka, ke, volume):
    return [-ka * y[0], ka * y[0] / volume - ke * y[1]]


def value(tensor):
    return pytensor.function([], tensor, mode=PYTHON)()


def reference(rhs, y0, times, args=()):
    span = (0, max(times))
    tight = {"method": "DOP853", "rtol": 1e-13, "atol": 1e-13, "dense_output": True}
    return solve_ivp(rhs, span, y0, args=args, **tight).sol(times).T


def value_and_jacobian(build, point, mode=PYTHON):
    """`build` maps a vector to a tensor. The Jacobian has a row for each of its entries."""
    x = pt.vector(shape=(len(point),), dtype="float64")
    out = build(x)
    cotangent = out.type()
    gradient = pytensor.grad(None, x, known_grads={out: cotangent})
    f = pytensor.function([x], out, mode=mode)
    pull = pytensor.function([x, cotangent], gradient, mode=mode)
    result = f(point)
    return result, np.array([pull(point, row.reshape(result.shape)) for row in np.eye(result.size)])


def assert_gradient_matches_differences(build, point, rtol=1e-6, step=1e-6, mode=PYTHON):
    """With a random cotangent, along every coordinate (or some random directions if many)."""
    rng, point = np.random.default_rng(0), np.asarray(point, float)
    x = pt.vector(shape=point.shape, dtype="float64")
    out = build(x)
    f = pytensor.function([x], out, mode=mode)
    weights = rng.normal(size=f(point).shape)
    gradient = pytensor.function([x], pt.grad((out * weights).sum(), x), mode=mode)(point)
    directions = np.eye(len(point)) if len(point) < 20 else rng.normal(size=(5, len(point)))
    differences = [
        np.sum((f(point + step * d) - f(point - step * d)) * weights) / (2 * step)
        for d in directions
    ]
    assert np.isfinite(gradient).all()
    assert np.abs(differences).max() > 0
    tolerance = rtol * np.abs(differences).max()
    np.testing.assert_allclose(directions @ gradient, differences, rtol=rtol, atol=tolerance)


def last_and_gradient(rhs, y0, times, point, method=None, **options):
    """The solution's last entry and its gradient in `point`, which `rhs` gets as its `args`.

    `y0` and any option may be a function of those too.
    """
    x = pt.vector(shape=(len(point),), dtype="float64")
    args = tuple(x[i] for i in range(len(point)))
    given = {"y0": y0, "method": method or pmp.Auto(), **options}
    given = {name: v(*args) if callable(v) else v for name, v in given.items()}
    last = pmp.ODE(rhs, times=times, args=args, **given).solve().ravel()[-1]
    gradient = pt.grad(last, x, disconnected_inputs="ignore")
    return pytensor.function([x], [last, gradient], mode=ONE_SOLVE)(np.asarray(point, float))
