"""A jump that moves has no gradient, and a corner or a jump that stays has the right one."""

import cloudpickle
import numpy as np
import pymc as pm
import pymc.dims as pmd
import pytensor
import pytensor.tensor as pt
import pytest
from pymc.pytensorf import rewrite_pregrad
from pytensor.gradient import NullTypeGradError

import pymc_probnum as pmp
from tests.fem.helpers import unit_basis, value
from tests.support import assert_gradient_matches_differences

LINE, SQUARE = unit_basis("LineP1", 10), unit_basis("TriP1", 4)
IN_TIME = {"initial": 0, "times": [1.0], "method": pmp.ImplicitEuler(0.125)}


def rod(coefficient):
    return pmp.Diffusion(LINE, coefficient=coefficient, source=1, points=[0.5])


def heated(source, **more):
    return pmp.PDE(LINE, flux=lambda p: p.grad, source=source, points=[0.5], **more)


def disc(a):
    return lambda x: 1.0 * ((x[0] - a) ** 2 + (x[1] - 0.5) ** 2 < 0.1)


JUMPS = {
    "switch": lambda a: rod(lambda x: pt.switch(x[0] < a, 1.0, 5.0)),
    "table": lambda a: rod(lambda x: pt.as_tensor([1.0, 5])[(x[0] + a).astype(int) % 2]),
    "floor": lambda a: rod(lambda x: 1 + pt.floor(x[0] + a) ** 2),
    "box": lambda a: rod(lambda x: 1 + pt.and_(x[0] > a, x[0] < a + 0.2)),
    "disc": lambda a: pmp.Diffusion(SQUARE, source=disc(a)),
    "boundary": lambda a: pmp.Diffusion(SQUARE, dirichlet=lambda x: pt.sign(x[0] - a)),
    "time": lambda a: pmp.Heat(LINE, source=lambda x, t: 1.0 * (t < a), **IN_TIME),
    "p.x": lambda a: heated(lambda p: 1.0 * (p.x[0] < a)),
    "p.value": lambda a: heated(lambda p: p.value(lambda x: 1.0 * (x[0] < a))),
    "p.t": lambda a: heated(lambda p: 1.0 * (p.t < a), **IN_TIME),
    "p.u": lambda a: heated(lambda p: a + pt.switch(p.u > 273.15, 1.0, 0.0)),
}
CORNERS = {
    "switch": lambda a: rod(lambda x: 1 + pt.switch(x[0] < a, a - x[0], 0)),
    "two sides": lambda a: rod(lambda x: 1 + (x[0] < a) * a**2 + (x[0] >= a) * x[0] ** 2),
    "interp": lambda a: rod(lambda x: pt.interp(x[0] - a, [-0.3, 0, 0.3], [1.0, 3, 2])),
    "fixed place": lambda a: rod(lambda x: pt.switch(x[0] < 0.5, a, 5.0)),
    "everywhere": lambda a: rod(lambda x: pt.switch(a > 0, a + x[0], 5.0)),
    "p.u": lambda a: heated(lambda p: a + pt.switch(p.u > 0.01, p.u - 0.01, 0.0)),
}


@pytest.mark.parametrize("name", JUMPS)
def test_a_jump_that_moves_has_no_gradient(name):
    with pm.Model():
        a = pm.Normal("a", 0.5, 0.1)
        with pytest.raises(NullTypeGradError, match="Smooth the jump"):
            pt.grad(JUMPS[name](a).solve().sum(), a)


@pytest.mark.parametrize("name", CORNERS)
def test_a_corner_keeps_its_gradient(name):
    assert_gradient_matches_differences(lambda a: CORNERS[name](a[0]).solve(), [0.43])


def test_the_value_and_the_other_gradients_stay():
    a, k = pt.dscalars("a", "k")
    u = rod(lambda x: k * pt.switch(x[0] < a, 1.0, 5.0)).solve()[0]
    fixed = value(rod(lambda x: np.where(x[0] < 0.7, 1.0, 5.0)).solve())[0]
    found = pytensor.function([a, k], [u, pt.grad(u, k)], mode="FAST_COMPILE")(0.7, 1)
    np.testing.assert_allclose(found, [fixed, -fixed])
    with pytest.raises(NullTypeGradError, match="`coefficient` jumps"):
        pt.grad(u, a)


def test_copies_of_a_model_know_that_there_is_no_gradient():
    with pm.Model() as model:
        a = pm.Beta("a", 2, 2, shape=2)
        u = pt.vectorize(lambda a: JUMPS["switch"](a).solve()[0], "()->()")(a)
        pm.Normal("y", u, 0.01, observed=[0.07, 0.08])
    for copy in model, cloudpickle.loads(cloudpickle.dumps(model)):
        with pytest.raises(NullTypeGradError):
            pt.grad(rewrite_pregrad(copy.logp()), copy.value_vars)


def test_a_labelled_variable_can_move_a_jump():
    with pm.Model(coords={"side": ["left", "right"]}) as model:
        a = (pmd.Normal("a", 1, 0.1, dims="side") / 2).values[0]
        pm.Normal("y", JUMPS["switch"](a).solve(), observed=[0.1])
    with pytest.raises(NullTypeGradError):
        model.dlogp()


@pytest.mark.slow
def test_a_sampler_needs_no_gradient_to_find_the_jump():
    basis, points = unit_basis("LineP1", 100), np.linspace(0.1, 0.9, 5)

    def solved(a):
        return pmp.Diffusion(
            basis, coefficient=lambda x: pt.switch(x[0] < a, 1.0, 5.0), source=1, points=points
        ).solve()

    with pm.Model():
        pm.Normal("y", solved(pm.Beta("a", 2, 2)), 0.003, observed=value(solved(0.7)))
        fit = pm.sample(200, tune=200, chains=1, random_seed=0, progressbar=False)
    assert fit.posterior["a"].mean() == pytest.approx(0.7, abs=0.02)
