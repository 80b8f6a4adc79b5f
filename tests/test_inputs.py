"""Any variable of a PyMC model may be any input of a forward model."""

import numpy as np
import pymc as pm
import pymc.dims as pmd
import pytensor
import pytensor.tensor as pt
import pytest
import xarray as xr

import pymc_probnum as pmp
from pymc_probnum.inputs import current_shape, current_value, frozen
from tests.support import PYTHON, decay

TIMES = np.array([2.0, 3.0, 4.5])
RING = np.array([[0, 1, 1], [1, 0, 1], [1, 1, 0]])


def cholesky(name):
    return pm.LKJCholeskyCov(name, n=2, eta=2, sd_dist=pm.HalfCauchy.dist(2, size=2))[2]


def imputed(name):
    with pytest.warns(pm.exceptions.ImputationWarning):
        return pm.Normal(name, pm.Normal("mu", 2), observed=np.array([3, np.nan]))


PRIORS = {
    "LKJCholeskyCov": cholesky,
    "LKJCorr": lambda name: pm.LKJCorr(name, n=3, eta=2),
    "HalfCauchy": lambda name: pm.HalfCauchy(name, 2),
    "HalfStudentT": lambda name: pm.HalfStudentT(name, 3, 2),
    "Truncated": lambda name: pm.Truncated(name, pm.Gamma.dist(2, 1), 1, 4),
    "Censored": lambda name: pm.Censored(name, pm.Normal.dist(pm.Normal("mu", 1)), 0, 4),
    "ZeroSumNormal": lambda name: pm.ZeroSumNormal(name, dims="group"),
    "Mixture": lambda name: pm.Mixture(
        name, [0.3, 0.7], [pm.Normal.dist(1), pm.Laplace.dist(3, 1)]
    ),
    "random walk": lambda name: pm.GaussianRandomWalk(name, 1, init_dist=pm.Normal.dist(), steps=2),
    "AR": lambda name: pm.AR(name, [0.5], init_dist=pm.Normal.dist(2), steps=3),
    "ICAR": lambda name: pm.ICAR(name, W=RING),
    "Flat with initval": lambda name: pm.Flat(name, initval=3.0),
    "Poisson": lambda name: pm.Poisson(name, 3),
    "hierarchical": lambda name: pm.Normal(name, pm.HalfCauchy("mu", 3), dims="group"),
    "imputed": imputed,
    "CustomDist from a graph": lambda name: pm.CustomDist(
        name, 1.0, dist=lambda mu, size: pt.exp(pm.Normal.dist(mu, size=size))
    ),
    "CustomDist from a density": lambda name: pm.CustomDist(
        name, 1.0, logp=lambda x, mu: -((x - mu) ** 2), dims="group"
    ),
    "dims": lambda name: pmd.Normal(name, pmd.HalfNormal("mu", 2), dims="group"),
    "dims, reordered": lambda name: pmd.Normal(
        name, pmd.Gamma("mu", 2, 1, dims="pair"), dims=("pair", "group")
    ),
    "dims, ZeroSumNormal": lambda name: pmd.ZeroSumNormal(name, core_dims="group", dims="group"),
    "dims, Censored": lambda name: pmd.Censored(name, pmd.Normal.dist(1, 1), lower=0, upper=4),
}


@pytest.mark.parametrize("prior", PRIORS)
def test_every_input_may_depend_on_any_prior(prior):
    with pm.Model(coords={"group": range(3), "pair": range(2)}) as model:
        x = PRIORS[prior]("x")
        share = pt.tanh(pt.as_tensor(x, allow_xtensor_conversion=True).mean() / 9)
        ode = pmp.ODE(
            decay,
            2 + share,
            TIMES + share,
            args=(1 - share,),
            t0=share / 2 - 1,
            jumps=([1 + share], [3.0]),
            method=pmp.RK4(step=0.02),
        )
        solution = current_value(ode.solve())
        assert ode.diagnose().ok
    with pytensor.config.change_flags(cxx=""):
        start = model.initial_point(0)
    (graph,) = model.replace_rvs_by_values([share])
    s = graph.eval(start, mode=PYTHON, on_unused_input="ignore")
    exact = (2 + s) * np.exp((s - 1) * (TIMES + s / 2 + 1)) + 3 * np.exp((s - 1) * (TIMES - 1))
    np.testing.assert_allclose(solution, exact, rtol=1e-6)


def test_a_point_gives_variables_by_name_and_nothing_else():
    with pm.Model(coords={"group": range(2)}):
        mean, x = pm.Normal("mean"), pmd.Normal("x", dims="group")
        twice = pm.Deterministic("twice", 2 * mean)
        measured = pm.Normal("measured", mean, observed=7.0)
    total = twice + x.values.mean() + measured  # PyTensor calls the middle term "mean" too
    assert current_value(total, {"mean": 50, "x": [1, 3]}) == 109
    assert current_value(total, {"twice": 10, "x": [1, 3]}) == 19
    with pytest.raises(ValueError, match="no value for x"):
        current_value(total, {"mean": 1})
    with pytest.raises(ValueError, match=r"gives mean the shape \(2,\)"):
        current_value(total, {"mean": [1, 2], "x": [1, 3]})


def test_a_point_may_be_one_draw_of_a_fit():
    with pm.Model(coords={"group": ["a", "b"]}) as model:
        x = pm.Normal("x", dims="group")
    draws = xr.DataArray([[1.0, 3.0]], {"draw": [0], "group": ["a", "b"]}).to_dataset(name="x")
    for fit in (draws, xr.DataTree(draws)):
        assert current_value(x.sum() / model.dim_lengths["group"], fit.isel(draw=0)) == 2


def test_a_minibatch_has_one_value_and_is_frozen_from_all_rows():
    times, data = pm.Minibatch(np.arange(10.0), 2 * np.arange(10.0), batch_size=3)
    assert current_shape(times) == (3,)
    np.testing.assert_array_equal(current_value(times + data), [0, 3, 6])
    assert frozen((times + data).max()).data == 27
