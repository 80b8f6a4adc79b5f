"""The reference solvers converge whatever the method that they judge cannot see."""

import numpy as np
import pytensor.tensor as pt
import pytest

import pymc_probnum as pmp
from tests.support import decay, value


def sequence(ode):
    members = [ode]
    while (finer := members[-1].finer(value)) is not members[-1]:
        members.append(finer)
    return members


@pytest.mark.parametrize(
    "method", [pmp.Euler(1), pmp.ImplicitEuler(1), pmp.Tsit5(rtol=1e-2, atol=1), pmp.Auto(1e-12)]
)
def test_the_sequence_ends_and_each_member_is_stricter(method):
    _, *methods = (x.method for x in sequence(pmp.ODE(decay, 1, [1], args=(1,), method=method)))
    assert len(methods) == 4
    assert (np.diff([x.rtol for x in methods]) <= 0).all()
    assert (np.diff([x.min_steps for x in methods]) > 0).all()
    assert methods[0].rtol < getattr(method, "rtol", 1)
    assert all(x.atol is None for x in methods)


def test_a_pulse_that_the_state_sets_off_is_found():
    def rhs(t, y):
        return [1, pt.exp(-(((y[0] - 37) / 0.1) ** 2)) / (0.1 * np.sqrt(np.pi))]

    ode = pmp.ODE(rhs, [0, 1], [100], method=pmp.Tsit5(rtol=1e-3))
    assert value(ode.finer(value).solve())[0, 1] == pytest.approx(2, rel=1e-6)


def test_min_steps_must_be_positive():
    with pytest.raises(ValueError, match="min_steps"):
        pmp.Auto(min_steps=0)


def test_each_member_is_allowed_the_steps_that_it_must_take():
    ode = pmp.ODE(decay, 1, [1], args=(1,), method=pmp.Auto(max_steps=40))
    for member in sequence(ode)[1:3]:
        np.testing.assert_allclose(value(member.solve()), np.exp(-1))
