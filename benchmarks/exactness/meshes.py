"""Meshes. The exact solutions are closed forms, series, or graded elements in scikit-fem."""

from functools import cache

import numpy as np
import pytensor.tensor as pt
import skfem
from scipy.interpolate import BarycentricInterpolator
from skfem.helpers import dot, grad

import pymc_probnum as pmp

from .case import LOG_NORMAL, STUDENT, Case

WELLS = np.array([[0.31, 0.68], [0.42, 0.59]])
CENTRE, RADIUS = np.array([[0.48], [0.53]]), 0.23
ALONG = np.linspace(0.05, 0.95, 10)
MODES = np.pi * np.arange(1, 4001)[:, None]


def square(n, low=0):
    side = low + np.linspace(0, 1, n + 1)
    return skfem.Basis(skfem.MeshTri.init_tensor(side, side), skfem.ElementTriP1())


def line(n):
    return skfem.Basis(skfem.MeshLine(np.linspace(0, 1, n + 1)), skfem.ElementLineP1())


def lattice(n, dim=2):
    """Sensors that lie on no mesh line."""
    return np.reshape(np.meshgrid(*[(np.arange(n) + 0.71) / (n + 0.5)] * dim), (dim, -1))


def green(points, well):
    """The unit square's response to a unit point source, by its sine series."""
    low, high = np.minimum(points[1], well[1]), np.maximum(points[1], well[1])
    across = np.exp(MODES * (low - high)) * np.expm1(-2 * MODES * low)
    across *= np.expm1(-2 * MODES * (1 - high)) / np.expm1(-2 * MODES)
    return -(np.sin(MODES * points[0]) * np.sin(MODES * well[0]) * across / MODES).sum(axis=0)


def mound(points):
    """Its response to a unit source everywhere."""
    (x, y), odd = points, MODES[::2]
    across = (np.exp(-odd * y) + np.exp(-odd * (1 - y))) / (1 + np.exp(-odd))
    return x * (1 - x) / 2 - (4 / odd**3 * np.sin(odd * x) * across).sum(axis=0)


def wells(name, distances, scale):
    near = [WELLS + np.array([[0.6], [0.8]]) * distance for distance in distances]
    points = np.hstack([lattice(4), *near])
    first, second, recharge = green(points, WELLS[:, 0]), green(points, WELLS[:, 1]), mound(points)

    def solve(k, q1, q2):
        sources = WELLS, [-q1, -q2]
        return pmp.Diffusion(
            square(16), coefficient=k, source=10, point_sources=sources, points=points
        ).solve()

    def exact(k, q1, q2):
        return (10 * recharge - q1 * first - q2 * second) / k

    return Case(name, solve, exact, {"k": 1, "q1": 1, "q2": 0.6}, scale)


def about_disc(x, outer, inner, slope):
    """A disc of another conductivity in an endless plate, with a unit source and a gradient."""
    squares = ((x - CENTRE) ** 2).sum(axis=0)
    within = np.minimum(squares, RADIUS**2)
    dipole = (outer - inner) / (outer + inner) * RADIUS**2 / np.maximum(squares, RADIUS**2)
    heating = -(squares - within) / (4 * outer) + (RADIUS**2 - within) / (4 * inner)
    return slope * (x[0] - CENTRE[0]) * (1 + dipole) + heating


def disc(outer, inner, slope):
    def conductivity(x):
        return pt.switch(((x - CENTRE) ** 2).sum(axis=0) < RADIUS**2, inner, outer)

    return pmp.Diffusion(
        square(16),
        coefficient=conductivity,
        source=1,
        dirichlet=lambda x: about_disc(x, outer, inner, slope),
        points=lattice(5),
    ).solve()


def by_skfem(side, conductivity, points, *, is_driven=False):
    """With a unit source and cold edges, or else driven from left to right between insulators."""
    basis = skfem.Basis(skfem.MeshQuad.init_tensor(side, side), skfem.ElementQuad2())
    form = skfem.BilinearForm(lambda u, v, w: conductivity(w.x) * dot(grad(u), grad(v)))
    load, known = skfem.LinearForm(lambda v, w: v).assemble(basis), basis.zeros()
    fixed = basis.get_dofs().all()
    if is_driven:
        fixed = np.flatnonzero(np.isin(basis.doflocs[0], side[[0, -1]]))
        load, known = 0 * load, 1.0 * (basis.doflocs[0] > 0)
    u = skfem.solve(*skfem.condense(form.assemble(basis), load, x=known, D=fixed))
    return basis.probes(points) @ u


def tabulated(function, median):
    """A function of one positive number, interpolated within a factor of 7 of `median`."""

    @cache
    def table():
        nodes = 2 * np.cos(np.pi * np.arange(11) / 10)
        return BarycentricInterpolator(nodes, [function(median * np.exp(x)) for x in nodes])

    return lambda column: table()(np.log(column[:, 0] / median).clip(-2, 2))


def chequerboard(name, scale, *, is_driven):
    points, uniform = lattice(5) - 0.5, np.linspace(0, 0.5, 13)[1:]
    # At the centre the solution varies like r**0.13, so the mesh is graded over many decades.
    half = np.concatenate([uniform[0] * 0.4 ** np.arange(24, 0, -1), uniform])
    side = np.concatenate([-half[::-1], [0], half])

    def unit(contrast):
        return by_skfem(
            side, lambda x: np.where(x[0] * x[1] > 0, contrast, 1), points, is_driven=is_driven
        )

    def solve(contrast, forcing):
        driven = {"dirichlet": {"left": 0, "right": forcing}, "neumann": 0}
        return pmp.Diffusion(
            square(16, -0.5),
            coefficient=lambda x: pt.switch(x[0] * x[1] > 0, contrast, 1),
            points=points,
            **driven if is_driven else {"source": forcing},
        ).solve()

    table = tabulated(unit, 100)
    return Case(name, solve, lambda c, f: f * table(c), {"contrast": 100, "forcing": 10}, scale)


def plate(k, trend):
    return pmp.Diffusion(
        square(8), coefficient=lambda x: k * pt.exp(trend * x[0]), source=10, points=lattice(20)
    ).solve()


unit_plate = tabulated(
    lambda trend: by_skfem(np.linspace(0, 1, 49), lambda x: np.exp(trend * x[0]), lattice(20)), 0.5
)


def rod(k, amplitude):
    return pmp.Heat(
        line(8),
        initial=lambda x: amplitude * (np.sin(np.pi * x[0]) + np.sin(3 * np.pi * x[0]) / 2),
        coefficient=k,
        times=[0.2, 0.6, 1.0],
        points=ALONG,
        method=pmp.ImplicitEuler(step=0.1),
    ).solve()


def cooled(k, amplitude):
    x, t = np.tile(ALONG, 3), np.repeat([0.2, 0.6, 1.0], len(ALONG))
    first, third = (np.sin(mode * x) * np.exp(-k * mode**2 * t) for mode in MODES[[0, 2], 0])
    return amplitude * (first + third / 2)


def wall(brick, foam):
    """A unit flux through two layers, whose interface lies inside an element."""
    return pmp.Diffusion(
        line(8),
        coefficient=lambda x: pt.switch(x[0] < 0.43, brick, foam),
        dirichlet={"left": 0},
        neumann=1,
        points=ALONG,
    ).solve()


def pellet(diffusivity, surface):
    """A reactant that is used up in a thin layer beneath the surface."""
    return pmp.Diffusion(
        line(8), coefficient=diffusivity, reaction=1, dirichlet=surface, points=ALONG / 8
    ).solve()


def in_pellet(diffusivity, surface):
    depth = np.sqrt(diffusivity)
    return surface * np.cosh((ALONG / 8 - 0.5) / depth) / np.cosh(0.5 / depth)


def cube(k, loss):
    mesh = skfem.MeshTet.init_tensor(*[np.linspace(0, 1, 5)] * 3)
    return pmp.Diffusion(
        skfem.Basis(mesh, skfem.ElementTetP1()),
        coefficient=k,
        reaction=loss,
        source=lambda x: 30 * np.cos(np.pi * x).prod(axis=0) + 5,
        neumann=0,
        points=lattice(3, 3),
    ).solve()


def in_cube(k, loss):
    return 30 * np.cos(np.pi * lattice(3, 3)).prod(axis=0) / (3 * np.pi**2 * k + loss) + 5 / loss


CASES = [
    Case(
        "Plate, 400 sensors, unknown noise",
        plate,
        lambda k, trend: 10 / k * unit_plate(trend),
        {"k": 1.3, "trend": 0.5, "noise": 0.001},
        None,
    ),
    wells("Wells, sensors 0.005 away", [0.005, -0.005], 0.0015),
    wells("Wells, sensors 0.02 to 0.07 away", [0.02, -0.04, 0.07], 0.00015),
    Case(
        "Disc of a hundredth the conductivity",
        disc,
        lambda *args: about_disc(lattice(5), *args),
        {"outer": 1, "inner": 0.01, "slope": 1},
        0.005,
    ),
    chequerboard("Chequerboard, heated", 0.0005, is_driven=False),
    chequerboard("Chequerboard, driven", 0.04, is_driven=True),
    Case("Cooling rod, implicit Euler 0.1", rod, cooled, {"k": 0.1, "amplitude": 2}, 0.005),
    Case(
        "Layered wall, log-normal",
        wall,
        lambda brick, foam: ALONG.clip(max=0.43) / brick + (ALONG - 0.43).clip(0) / foam,
        {"brick": 1, "foam": 0.05},
        0.01,
        LOG_NORMAL,
    ),
    Case("Thin layer, Student", pellet, in_pellet, dict(d=0.001, surface=1), 0.003, STUDENT),
    Case("Cube", cube, in_cube, {"k": 1, "loss": 2}, 0.02),
]
