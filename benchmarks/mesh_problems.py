"""Inverse problems on coarse meshes and with coarse simulators, smooth and otherwise.

Each forward model is a function of four parameters.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import pytensor.tensor as pt
import skfem

import pymc_probnum as pmp

TRUTH = np.array([0.4, -0.6, 0.5, -0.3])
LINE = np.linspace(0.05, 0.95, 15)
WELLS = np.array([[0.31, 0.72], [0.43, 0.58]])
TIMES = np.linspace(0.02, 0.2, 10)


def lattice(n, dim=2):
    return np.reshape(np.meshgrid(*[np.arange(1, n + 1) / (n + 1)] * dim), (dim, -1))


def scattered(n, dim=2):
    return np.random.default_rng(n).uniform(0.05, 0.95, (dim, n))


def around_wells(distances, wells=WELLS):
    """Sensors at these distances from each well, and as many elsewhere as make 25."""
    offsets = np.random.default_rng(0).normal(size=(*wells.shape, len(distances)))
    near = wells[..., None] + distances * offsets / np.linalg.norm(offsets, axis=0)
    near = near.reshape(len(wells), -1)
    return np.c_[near, scattered(25 - near.shape[1], len(wells))]


def basis_of(element, n):
    """`element`, such as "TriP1", on the unit cube with `n` cells a side."""
    x, shape = np.linspace(0, 1, n + 1), element.rstrip("P12")
    dim = {"Line": 1, "Tri": 2, "Quad": 2}.get(shape, 3)
    mesh = skfem.MeshLine(x) if dim == 1 else getattr(skfem, f"Mesh{shape}").init_tensor(*[x] * dim)
    return skfem.Basis(mesh, getattr(skfem, f"Element{element}")())


def waves(theta, x):
    if len(x) == 1:
        return pt.exp(theta @ np.cos(np.pi * np.arange(4)[:, None] * x[0]))
    cx, cy = np.cos(np.pi * x[:2])
    return pt.exp(theta @ np.stack([1 + 0 * cx, cx, cy, cx * cy]))


def blocks(theta, x, cuts=(0.5, 0.5), contrast=1):
    if len(x) == 1:
        return pt.exp(theta)[(4 * x[0]).astype(int)]
    values = pt.exp(theta) * np.array([contrast, 1, 1, contrast])
    return values[(x[0] > cuts[0]) + 2 * (x[1] > cuts[1])]


def inclusion(theta, x, contrast=0.01):
    inside = np.linalg.norm(x - np.array([[0.48], [0.53], [0.5]])[: len(x)], axis=0) < 0.23
    outside = pt.exp(theta[1] + theta[2] * (x[0] - 0.5) + theta[3] * (x[1] - 0.5))
    return pt.where(inside, contrast * pt.exp(theta[0]), outside)


def liner(theta, x):
    """A slanted barrier, a sixth of an element thick."""
    inside = np.abs(x[0] + 0.2 * x[1] - 0.57) < 0.005
    return pt.where(inside, 0.01, 1) * waves(theta / 2, x)


def steady(element, n, field, theta, per_element=False, **terms):
    basis, coefficient = basis_of(element, n), partial(field, theta)
    if per_element:
        coefficient = coefficient(basis.mesh.p[:, basis.mesh.t].mean(axis=1))
    points = {1: LINE, 2: lattice(5), 3: scattered(25, 3)}[basis.mesh.dim()]
    return pmp.Diffusion(basis, coefficient=coefficient, **{"source": 10, "points": points} | terms)


def aquifer(element, n, distances, theta, wells=WELLS):
    sources, points = (wells, [1, -0.7]), around_wells(np.array(distances), wells)
    return steady(element, n, waves, theta, source=0, point_sources=sources, points=points)


def flow_across(element, n, field, theta, **options):
    terms = {"dirichlet": {"right": 0}, "neumann": {"left": 1, ("top", "bottom"): 0}, "source": 0}
    return steady(element, n, field, theta, points=scattered(25), **terms, **options)


def corner(theta):
    basis = skfem.Basis(skfem.MeshTri.init_lshaped().refined(3), skfem.ElementTriP1())
    points = 2 * scattered(34) - 1
    points = np.c_[points[:, points.min(axis=0) < 0], [-0.03, -0.02]]
    return pmp.Diffusion(basis, coefficient=lambda x: waves(theta, x / 2), source=1, points=points)


def skin(element, theta):
    """A reaction confines the solution to a layer, a third of an element thick."""
    dim = 1 if element == "LineP1" else 2
    points = np.vstack([np.geomspace(0.004, 0.1, 20), scattered(20)[0]])[:dim]
    return pmp.Diffusion(
        basis_of(element, 16),
        coefficient=lambda x: pt.exp(theta[0] * (x[1] if dim > 1 else 10 * x[0].clip(max=0.1))),
        reaction=2500 * pt.exp(theta[1]),
        source=500 * theta[2],
        dirichlet={"left": 2 + theta[3]},
        neumann=0,
        points=points,
    )


def spot(theta):
    """A smooth heater, a tenth of an element wide."""
    source = lambda x: 1e4 * np.exp(-((x - WELLS[:, :1]) ** 2).sum(axis=0) / (2 * 0.006**2))  # noqa: E731
    return steady("TriP1", 16, waves, theta, source=source)


def roaming(theta):
    """A heater, a quarter of an element wide, whose place is unknown."""
    centre = 0.5 + 0.3 * pt.tanh(theta[:2, None] / 2)
    return pmp.Diffusion(
        basis_of("TriP1", 8),
        coefficient=pt.exp(theta[2] / 2),
        source=lambda x: 100 * pt.exp(theta[3] * x[0] / 4 - ((x - centre) ** 2).sum(0) / 0.0018),
        points=lattice(5),
    )


def reacting(theta):
    """A boundary layer forms only in the prior's tail."""
    return pmp.Diffusion(
        basis_of("LineP1", 8),
        reaction=10 * pt.exp(1.5 * theta[0]),
        source=5 * theta[1],
        dirichlet={"left": 2 + theta[2] / 3, "right": 1 + theta[3] / 3},
        points=LINE,
    )


def cooling(element, n, method, theta, **terms):
    basis = basis_of(element, n)
    points = LINE[::2] if element == "LineP1" else scattered(8)
    usual = {"initial": lambda x: np.sin(np.pi * x).prod(axis=0), "points": points, "times": TIMES}
    return pmp.Heat(basis, coefficient=partial(waves, theta), method=method, **usual | terms)


def pumping_test(theta):
    """A well that stops within a step."""
    return cooling(
        "TriP1",
        12,
        pmp.ImplicitEuler(step=0.02),
        theta,
        initial=0,
        point_sources=(WELLS[:, :1], lambda x, t: 1.0 * (t < 0.107)),
        points=around_wells(np.array([0.01, 0.03, 0.08]), WELLS[:, :1])[:, :8],
    )


def quadrature(theta, field=waves, cells=3, order=2):
    """The integral of the field from 0 to each sensor, by the midpoint rule."""

    def integrals(n):
        x = LINE[:, None] * (np.arange(n) + 0.5) / n
        return field(theta, x.reshape(1, -1)).reshape(x.shape).mean(axis=1) * LINE

    return pmp.Simulator(integrals, order=order, resolution=cells)


def singular(theta, x):
    """The midpoint rule has order 1/2 on this."""
    return waves(theta, x) / np.sqrt(x[0])


def oscillator(theta, steps, order):
    """A damped spring, by Euler's method with this many steps to each of 15 times."""
    rate, frequency = 0.3 * pt.exp(theta[0] / 2), 2 * pt.exp(theta[1] / 4)

    def positions(n):
        real, imaginary, count = 1 - rate * 0.3 / n, frequency * 0.3 / n, n * np.arange(1, 16)
        angle = count * pt.arctan2(imaginary, real) + theta[2]
        return (real**2 + imaginary**2) ** (count / 2) * pt.cos(angle) * pt.exp(theta[3])

    return pmp.Simulator(positions, order=order, resolution=steps)


@dataclass(frozen=True, eq=False)
class Problem:
    name: str
    forward: Callable
    truth: np.ndarray = field(default_factory=TRUTH.copy)
    prior_sd: float = 1.0


def _problems(forwards):
    return [Problem(name, partial(*f)) for name, f in forwards.items()]


EULER, MIDPOINT = pmp.ImplicitEuler(step=0.01), pmp.ImplicitMidpoint(step=0.02)
CHEQUERBOARD = partial(blocks, contrast=100)
by_element = partial(steady, per_element=True)

# The zero-mean noise is calibrated on these, at the larger noise level.
MILD = _problems(
    {
        "1-D, smooth, 8 P1": (steady, "LineP1", 8, waves),
        "1-D, layers, 8 P1": (by_element, "LineP1", 8, blocks),
        "Smooth, 8 x 8 P1": (steady, "TriP1", 8, waves),
        "Smooth, 16 x 16 P1": (steady, "TriP1", 16, waves),
        "Smooth, 4 x 4 Q2": (steady, "Quad2", 4, waves),
        "Blocks, 8 x 8 Q1": (by_element, "Quad1", 8, blocks),
        "Blocks, 16 x 16 Q1": (by_element, "Quad1", 16, blocks),
        "Blocks that cut 8 x 8 P1": (steady, "TriP1", 8, partial(blocks, cuts=(0.4, 0.6))),
        "3-D, smooth, 5 x 5 x 5 P1": (steady, "TetP1", 5, waves),
        "Heat, 16 P1, Euler": (cooling, "LineP1", 16, EULER),
        "Heat, 8 x 8 P1, midpoint": (cooling, "TriP1", 8, MIDPOINT),
        "Simulator, 3 cells": (quadrature,),
    }
)
HARD = _problems(
    {
        "Wells, sensors at 0.005, P1": (aquifer, "TriP1", 16, [0.005]),
        "Wells, sensors at 0.005, Q1": (aquifer, "Quad1", 16, [0.005]),
        "Wells, sensors at 0.02 to 0.07, P1": (aquifer, "TriP1", 16, [0.02, 0.04, 0.07]),
        "Disc of a hundredth, P1": (flow_across, "TriP1", 16, inclusion),
        "Heated disc of a hundredth, Q1": (steady, "Quad1", 16, inclusion),
        "Disc of a hundredfold, P1": (flow_across, "TriP1", 16, partial(inclusion, contrast=100)),
        "Chequerboard of 100, P1": (
            partial(flow_across, per_element=True),
            "TriP1",
            16,
            CHEQUERBOARD,
        ),
        "Chequerboard of 100, Q1": (flow_across, "Quad1", 16, CHEQUERBOARD),
        "Chequerboard of 100 that cuts P1": (
            flow_across,
            "TriP1",
            16,
            partial(CHEQUERBOARD, cuts=(0.4, 0.6)),
        ),
        "Thin barrier, P1": (flow_across, "TriP1", 16, liner),
        "L-shaped plate, P1": (corner,),
        "Narrow heater, P1": (spot,),
        "1-D, boundary layer": (skin, "LineP1"),
        "Boundary layer, Q1": (skin, "Quad1"),
        "3-D, wells, 5 x 5 x 5 Q1": (
            partial(aquifer, wells=np.r_[WELLS, [[0.5, 0.45]]]),
            "Hex1",
            5,
            [0.02],
        ),
        "Heat, quenched rod, midpoint": (partial(cooling, initial=1), "LineP1", 16, MIDPOINT),
        "Heat, hot patch, Euler": (
            partial(cooling, initial=lambda x: 1.0 * (np.abs(x - 0.45).max(axis=0) < 0.17)),
            "Quad1",
            10,
            EULER,
        ),
        "Heat, pumping test": (pumping_test,),
        "Simulator, order 1/2 stated as 2": (partial(quadrature, field=singular, cells=16),),
        "Simulator, order 1 stated as 4": (partial(oscillator, steps=16, order=4),),
        "Simulator, order 2 not stated": (partial(quadrature, cells=6, order=None),),
        "Simulator, not yet asymptotic": (partial(oscillator, steps=1, order=1),),
        "Simulator, jumps": (partial(quadrature, field=blocks, cells=16),),
    }
)
HARD.append(
    Problem(
        "Chequerboard of 100 under a vague prior",
        partial(flow_across, "TriP1", 16, blocks, per_element=True),
        np.log(10) * np.array([1, -1, -1, 1]),
        prior_sd=3.0,
    )
)
UNKNOWN_SIGMA = _problems(
    {
        "Smooth, 8 x 8 P1, 400 sensors": (partial(steady, points=lattice(20)), "TriP1", 8, waves),
        "Smooth, 8 x 8 Q1, 100 sensors": (
            partial(steady, points=scattered(100)),
            "Quad1",
            8,
            waves,
        ),
    }
)

# These are tried at truths all over the prior.
ANYWHERE = _problems(
    {
        "Heat, 16 P1, Euler": (cooling, "LineP1", 16, EULER),
        "Heat, quenched rod, midpoint": (partial(cooling, initial=1), "LineP1", 16, MIDPOINT),
        "1-D, smooth, 8 P1": (steady, "LineP1", 8, waves),
        "1-D, reaction, 8 P1": (reacting,),
        "Smooth, 4 x 4 P1": (steady, "TriP1", 4, waves),
        "Smooth, 8 x 8 P1": (steady, "TriP1", 8, waves),
        "Blocks, 8 x 8 Q1": (by_element, "Quad1", 8, blocks),
        "A heater anywhere, 8 x 8 P1": (roaming,),
        "Simulator, 3 cells": (quadrature,),
        "Simulator, not yet asymptotic": (partial(oscillator, steps=1, order=1),),
    }
)
