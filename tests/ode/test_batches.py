"""Many subjects in one Op, and vectorised solves."""

import numpy as np
import pandas as pd
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor.graph import vectorize_graph

import pymc_probnum as pmp
from pymc_probnum.ode.loop.build import compile_kernels
from pymc_probnum.ode.simd import Ensemble
from tests.support import (
    TIGHT,
    assert_gradient_matches_differences,
    decay,
    fitzhugh_nagumo,
    one_compartment,
    value,
    value_and_jacobian,
)

SUBJECT = np.array([2, 0, 0, 2, 3, 0, 2])  # subject 1 has no rows
TIMES = np.array([2.0, 1.3, 0.4, 0.5, 1.1, 3.0, 2.0])
STARTS = np.array([0, 0, 0.5, 0.25])
DOSES = (np.array([1.0, 0.7, 0.9]), np.array([[1.0, 0], [2, 0], [3, 0]]), np.array([2, 0, 2]))


def batch(x, method):
    y0, args = pt.stack([x[:4], pt.zeros(4)], 1), (x[4:8],)
    jumps = (DOSES[0] + x[9], DOSES[1] * x[10], DOSES[2])
    return pmp.ODE.batch(
        one_compartment,
        y0,
        TIMES,
        subject=SUBJECT,
        args=args,
        shared=(x[8], 2.0),
        t0=STARTS,
        jumps=jumps,
        breakpoints=[0.6],
        method=method,
    )


def alone(i, x, method):
    own = DOSES[2] == i
    jumps = (DOSES[0][own] + x[9], DOSES[1][own] * x[10])
    return pmp.ODE(
        one_compartment,
        [x[i], 0],
        TIMES[i == SUBJECT],
        args=(x[4 + i], x[8], 2.0),
        t0=STARTS[i],
        jumps=jumps,
        breakpoints=[0.6],
        method=method,
    )


POINT = np.array([1, 2, 3, 4, 1.5, 1, 0.7, 2, 0.3, 0.02, 1])


@pytest.mark.parametrize(
    "method", [TIGHT, pmp.Rosenbrock(1e-10), pmp.ImplicitMidpoint(0.15)], ids=repr
)
def test_a_batch_equals_separate_solves(method):
    together = value(batch(pt.constant(POINT), method).solve())
    for i in (0, 2, 3):
        np.testing.assert_allclose(
            together[i == SUBJECT], value(alone(i, POINT, method).solve()), 1e-9
        )
    assert_gradient_matches_differences(lambda x: batch(x, method).solve(), POINT)


@pytest.mark.parametrize(
    "noise", [pmp.LocalErrorNoise(), pmp.AdditiveNoise(0.2, correlation_time=1)], ids=repr
)
def test_each_subject_has_its_own_noise(noise):
    method, rng = pmp.Euler(step=0.15), np.random.default_rng(0)
    data = rng.uniform(size=(7, 2))
    data[5] = np.nan
    ode = batch(pt.constant(POINT), method)
    terms = value(pm.logp(pmp.InflatedNormal.dist(ode, sigma=0.1, noise=noise), data))
    normals = rng.normal(size=ode.noise_shape(noise))
    paths = value(ode.perturbed(noise, pt.constant(normals)))
    for i in (0, 2, 3):
        single, rows = alone(i, POINT, method), i == SUBJECT
        logp = pm.logp(pmp.InflatedNormal.dist(single, sigma=0.1, noise=noise), data[rows])
        np.testing.assert_allclose(terms[rows], value(logp), rtol=1e-9)
        np.testing.assert_allclose(
            paths[rows], value(single.perturbed(noise, pt.constant(normals[i]))), 1e-9
        )
    assert_gradient_matches_differences(
        lambda x: batch(pt.constant(POINT), method).perturbed(noise, x.reshape(normals.shape)),
        normals.ravel(),
    )


def test_a_failing_member_does_not_harm_the_others():
    def ode(x):
        return pmp.ODE.batch(
            lambda t, y, k, scale: -scale * k * y,
            [2, 2, 2, 2],
            [1, 1, 1, 1],
            subject=range(4),
            args=(x[:4],),
            shared=(x[4],),
            method=pmp.Tsit5(),
        )

    point = np.array([0.1, 1e9, np.nan, -1e4, 1])
    solution, jacobian = value_and_jacobian(lambda x: ode(x).solve(), point)
    exact = 2 * np.exp(-0.1)
    np.testing.assert_allclose(solution, [exact, np.nan, np.nan, np.nan], rtol=1e-6)
    np.testing.assert_allclose(jacobian[0], [-exact, 0, 0, 0, -0.1 * exact], rtol=1e-6)
    assert [report.ok for report in ode(pt.constant(point)).diagnose()] == [
        True,
        False,
        False,
        False,
    ]


def test_one_kernel_serves_any_number_of_subjects():
    before = compile_kernels.cache_info().misses
    for n in (3, 700):
        rates, subject = np.linspace(0.1, 1, n), np.random.default_rng(0).permutation(n)
        rhs = lambda t, y, k: -k * y - 0.0123 * y  # noqa: E731
        ode = pmp.ODE.batch(rhs, np.ones(n), np.ones(n), subject=subject, args=(rates,))
        np.testing.assert_allclose(value(ode.solve()), np.exp(-rates[subject] - 0.0123), rtol=1e-6)
    assert compile_kernels.cache_info().misses == before + 1


def test_each_subject_has_its_own_table_and_lag():
    def solve(x):
        rhs = lambda t, y, table, lag: pt.switch(t > pt.exp(lag), pt.interp(t, [0, 2], table), 0)  # noqa: E731
        return pmp.ODE.batch(
            rhs, [0, 0], [2, 2], subject=[0, 1], args=(x[:4].reshape((2, 2)), x[4:])
        ).solve()

    point = np.array([1, 1, 0, 2, np.log(0.5), 0])
    np.testing.assert_allclose(value(solve(pt.constant(point))), [1.5, 1.5], rtol=1e-9)
    assert_gradient_matches_differences(solve, point)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"subject": [1, 2]}, "`subject` holds 2.*from 0"),
        ({"subject": pd.Series(["a", "b"], dtype="category")}, "labels.*factorize"),
        ({"subject": [0]}, "1 entries"),
        ({"args": (0.5,)}, r"`args\[0\]`.*`shared`"),
        ({"args": ([1, 2, 3],)}, "leading axis of 2 subjects"),
        ({"y0": 1}, "n_subjects"),
    ],
)
def test_misuse(change, message):
    settings = {"y0": [1, 2], "times": [1, 2], "subject": [0, 1], "args": ([1, 2],)} | change
    with pytest.raises((TypeError, ValueError), match=message):
        pmp.ODE.batch(decay, **settings)


@pytest.mark.parametrize("method", [pmp.Tsit5(1e-9), pmp.RK4(step=0.01)], ids=repr)
def test_vectorize_is_native_and_differentiable(method):
    rates, times = pt.matrix(), pt.matrix()
    solve = pt.vectorize(
        lambda k, t: pmp.ODE(decay, 2, t, args=(k,), method=method).solve(), signature="(),(n)->(n)"
    )
    solution = solve(rates, times)
    k, t = np.array([[0.1, 0.5], [1, 2], [3, 0.7]]), np.array([[1, 0.5], [2, 0.3]])
    found, gradient = pytensor.function([rates, times], [solution, pt.grad(solution.sum(), rates)])(
        k, t
    )
    exact = 2 * np.exp(-k[..., None] * t)
    np.testing.assert_allclose(found, exact, rtol=1e-6)
    np.testing.assert_allclose(gradient, -(t * exact).sum(-1), rtol=1e-6)


@pytest.mark.parametrize("kind", [pmp.RK4, pmp.ImplicitEuler])
def test_an_ensemble_equals_its_members(kind):
    noise, c = pmp.LocalErrorNoise(), pt.scalar()
    ode = pmp.ODE(fitzhugh_nagumo, [-1, 1], [3, 0.55, 0], args=(0.2, 0.2, c), method=kind(step=0.1))
    member = pt.tensor(shape=ode.noise_shape(noise))
    path = ode.perturbed(noise, member)
    normals = np.random.default_rng(0).normal(size=(21, *member.type.shape))
    speeds = np.linspace(2, 3, 21)
    speeds[4] = np.nan
    all_normals, all_speeds = pt.tensor(shape=(None, *member.type.shape)), pt.vector()
    paths = vectorize_graph(path, {member: all_normals, c: all_speeds})
    together = pytensor.function([all_normals, all_speeds], paths)(normals, speeds)
    one = pytensor.function([member, c], path, mode="FAST_COMPILE")
    np.testing.assert_allclose(together, list(map(one, normals, speeds)), rtol=1e-10)


def test_an_ensemble_over_two_axes_runs_in_lanes():
    starts, rates = pt.matrix(shape=(None, 1)), pt.vector()
    solve = pt.vectorize(
        lambda y0, k: pmp.ODE(decay, y0, [1, 2], args=(k,), method=pmp.RK4(0.01)).solve(),
        signature="(),()->(n)",
    )
    f = pytensor.function([starts, rates], solve(starts, rates))
    assert any(isinstance(node.op, Ensemble) for node in f.maker.fgraph.toposort())
    exact = np.multiply.outer([1, 2], np.exp(-np.outer([0.1, 0.5, 1], [1, 2])))
    np.testing.assert_allclose(f([[1], [2]], [0.1, 0.5, 1]), exact, rtol=1e-9)


def test_rows_that_pass_to_a_subject_with_another_start_are_read_between_nodes():
    subject = pytensor.shared(np.array([0, 1]))
    options = {"subject": subject, "t0": [0, 0.25], "method": pmp.Euler(step=0.5)}
    solution = pmp.ODE.batch(lambda t, y: 1.0, [0, 0], [1, 1.25], **options).solve()
    subject.set_value(np.array([1, 0]))
    np.testing.assert_allclose(value(solution), [0.75, 1.25])


@pytest.mark.parametrize(
    ("name", "new", "named"),
    [
        ("dosed", [1, 2], "jumps"),
        ("dosed", [-1, 0], "jumps"),
        ("dosed", [0, 0.5], "jumps"),
        ("read", [0, 2], "subject"),
        ("y0", [0], "jumps"),
    ],
)
def test_new_data_may_not_name_a_subject_that_is_lacking(name, new, named):
    given = {"y0": [0.0, 0], "read": [0.0, 0], "dosed": [0.0, 1]}
    data = {key: pytensor.shared(np.array(x)) for key, x in given.items()}
    options = {"subject": data["read"], "jumps": ([0, 0], [1, 2], data["dosed"])}
    solution = pmp.ODE.batch(lambda t, y: 0.0, data["y0"], [1, 1], **options).solve()
    np.testing.assert_allclose(value(solution), [1, 1])
    data[name].set_value(np.array(new, float))
    with pytest.raises(ValueError, match=f"`{named}` now holds a subject that `y0` lacks"):
        value(solution)


@pytest.mark.slow
def test_a_subject_that_is_lacking_is_never_used_as_an_index():
    with pm.Model() as model:
        options = {"subject": pm.Data("subject", [0, 1]), "t0": [0, 0], "method": pmp.Euler(0.25)}
        ode = pmp.ODE.batch(decay, [1, 1], [1, 1], shared=(pm.Normal("k"),), **options)
        pmp.InflatedNormal("y", ode, sigma=0.1, observed=[0.3, 0.3])
        logp = model.compile_logp()
        pm.set_data({"subject": [0, 200_000_000]})
    with pytest.raises(ValueError, match="now holds a subject"):
        logp({"k": 1.0})
