"""Many experiments on one factorisation."""

from collections import Counter

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor.compile.mode import Mode
from pytensor.graph import vectorize_graph

import pymc_probnum as pmp
from tests.fem.helpers import assert_gradient, draw, function, grid, unit_basis, value

BASIS, POINTS = unit_basis("TriP1", 4), grid([0.3, 0.8])
WELLS = np.random.default_rng(0).uniform(0.1, 0.9, (8, 2))
EVEN, UNEVEN = pmp.ImplicitEuler(step=0.05), pmp.ImplicitMidpoint(grid=[0, 0.02, 0.1, 0.2])


def build(method, **terms):
    if method is None:
        return pmp.Diffusion(BASIS, points=POINTS, **terms)
    shared = {"initial": 0.3, "times": [0.2, 0.07], "method": method}
    return pmp.Heat(BASIS, points=POINTS, **shared | terms)


@pytest.mark.parametrize("method", [None, EVEN, UNEVEN])
def test_ten_experiments_are_ten_models(method):
    theta = pt.dvector()
    shared = {"coefficient": theta[0], "robin": {"top": (theta[1], 0.5)}, "neumann": {"left": 1}}
    own = [{"point_sources": (well, theta[2])} for well in WELLS]
    own += [{"source": lambda x: theta[3] * x[0]}, {"dirichlet": theta[4]}]
    if method:
        own[0] |= {"initial": lambda x: x[1], "dirichlet": lambda x, t: t * theta[0]}
    together = build(method, experiments=own, **shared).solve()
    some = [0, 7, 8, 9]
    apart = pt.stack([build(method, **shared, **own[k]).solve() for k in some], axis=-2)
    at = np.linspace(0.5, 1.5, 5)
    assert together.type.shape[-2:] == (10, 4)
    np.testing.assert_allclose(*function([theta], [together[..., some, :], apart])(at), rtol=1e-10)
    assert_gradient(together, theta, at)


def test_boundary_values_are_replaced_part_by_part():
    own = [{"neumann": {"right": 2}}, {"dirichlet": {"left": 3}}]
    model = build(None, dirichlet={"left": 1}, neumann=0, experiments=own)
    np.testing.assert_allclose(value(model.solve()), [1 + 2 * POINTS[0], [3] * 4])


@pytest.mark.parametrize(
    ("method", "noise"),
    [
        (None, pmp.LocalErrorNoise(centred=False)),
        (None, pmp.RandomMesh()),
        (UNEVEN, pmp.LocalErrorNoise(centred=False)),
    ],
)
def test_other_noises_treat_each_experiment_as_its_own_model(method, noise):
    own = [{"source": 1}, {"source": 100}]
    terms = {"initial": 0} if method else {}
    forward = build(method, experiments=own, **terms)
    errors = draw(pmp.RandomSolution.dist(forward, noise=noise, size=200)) - value(forward.solve())
    sizes = np.sqrt((errors**2).mean(axis=0))
    np.testing.assert_allclose(sizes[..., 1, :] / sizes[..., 0, :], 100, rtol=0.3)


def test_high_contrast_is_corrected_in_every_lane():
    terms = {"coefficient": np.where(np.arange(BASIS.nelems) % 16 < 8, 1, 1e11), "neumann": 0}
    terms |= {"dirichlet": {"left": 0}, "capacity": 1e-3}
    together = build(EVEN, experiments=[{"source": 1}, {"source": 2}], **terms)
    np.testing.assert_allclose(
        value(together.solve())[:, 1], value(build(EVEN, source=2, **terms).solve()), rtol=1e-6
    )


@pytest.mark.parametrize(
    ("experiments", "message"),
    [
        ({"source": [1, 2]}, "list with a dict"),
        ([], "list with a dict"),
        ([{"coefficient": 2}], "may set only"),
        ([{}, {"neumann": {"left": 1}}], "cannot share a matrix"),
        ([{"robin": (1, 0)}, {"robin": (2, 0)}], "cannot share a matrix"),
    ],
)
def test_misuse_raises(experiments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        build(None, experiments=experiments)


@pytest.mark.parametrize("method", [None, EVEN])
def test_separate_models_and_vectorised_rates_share_the_work(method):
    theta, rates = pt.tensor(shape=(2,)), pt.tensor(shape=(8,))
    shared = {"coefficient": lambda x: pt.exp(theta @ x)}
    forward = build(method, point_sources=(WELLS.T, rates), **shared)
    ways = [
        pt.stack([build(method, point_sources=(well, 1), **shared).solve() for well in WELLS]),
        vectorize_graph(forward.solve(), {rates: pt.constant(np.eye(8))}),
    ]
    at, weights = np.array([0.3, -0.6]), np.random.default_rng(0).normal(size=ways[0].type.shape)
    costs = [(weights * way**2).sum() for way in ways]
    expected = function([theta], [costs[0], pt.grad(costs[0], theta)])(at)
    for cost in costs:
        f = pytensor.function([theta], [cost, pt.grad(cost, theta)], mode=Mode("py", "fast_run"))
        for found, needed in zip(f(at), expected, strict=True):
            np.testing.assert_allclose(found, needed, rtol=1e-9)
        kinds = Counter(type(node.op).__name__ for node in f.maker.fgraph.apply_nodes)
        counts = [kinds[name] for name in ("Factorise", "StackSolve", "CholeskySolve", "Blocks")]
        assert counts == [1, 2, 0, 2]
