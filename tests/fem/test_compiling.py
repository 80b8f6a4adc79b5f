"""A new mesh, time step or data set compiles nothing of ours."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
import skfem
from numba.core.compiler import CompilerBase

import pymc_probnum as pmp
from pymc_probnum.backends import numba_op
from pymc_probnum.compiler import jit
from tests.support import ONE_SOLVE


def in_time(n):
    return {
        "initial": lambda x: x[0] * (1 - x[0]),
        "times": [1],
        "method": pmp.ImplicitEuler(1 / n),
    }


def diffusion(basis, a, points, n):
    return pmp.Diffusion(basis, coefficient=lambda x: pt.exp(a * x[0]), source=1, points=points)


def heat(basis, a, points, n):
    return pmp.Heat(basis, coefficient=lambda x: pt.exp(a * x[0]), points=points, **in_time(n))


def pde(basis, a, points, n):
    terms = {"flux": lambda p: p.grad, "source": lambda p: a * p.u * (1 - p.u)}
    return pmp.PDE(basis, **terms, points=points, **in_time(n))


@pytest.mark.parametrize("inflated", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("build", [diffusion, heat, pde])
def test_a_new_mesh_step_and_sensors_are_taken_without_compiling(build, inflated, monkeypatch):
    def gradient(n):
        basis = skfem.Basis(skfem.MeshLine(np.linspace(0, 1, 2 * n)), skfem.ElementLineP1())
        with pm.Model() as model:
            forward = build(basis, pm.Normal("a"), np.linspace(0.2, 0.7, n), n)
            data = np.full(forward.solve().type.shape, 0.01 * n)
            if inflated:
                pmp.InflatedNormal("y", forward, sigma=0.1, observed=data)
            else:
                pm.Normal("y", forward.solve(), 0.1, observed=data)
        return model.compile_dlogp(mode=ONE_SOLVE)({"a": 0.0})

    first = gradient(3)
    for owner, name in (jit, "load"), (numba_op, "_jitted"), (CompilerBase, "compile_extra"):
        monkeypatch.setattr(owner, name, lambda *_, **__: pytest.fail("compiled again"))
    assert np.isfinite(second := gradient(5)) and second != first
