"""One PDE of each kind, with a solution in closed form where its four parameters `a` are 1."""

import numpy as np
import pytensor.tensor as pt
import skfem

import pymc_probnum as pmp

PI = np.pi
ELEMENTS = {
    (1, 1): skfem.ElementLineP1,
    (1, 2): skfem.ElementLineP2,
    (2, 1): skfem.ElementTriP1,
    (2, 2): skfem.ElementTriP2,
    (3, 1): skfem.ElementTetP1,
    (3, 2): skfem.ElementTetP2,
}


def box(dim, n, degree=1, components=None):
    mesh = (skfem.MeshLine, skfem.MeshTri.init_tensor, skfem.MeshTet.init_tensor)[dim - 1]
    element = ELEMENTS[dim, degree]()
    element = skfem.ElementVector(element, components) if components else element
    return skfem.Basis(mesh(*[np.linspace(0, 1, n + 1)] * dim), element)


def sensors(dim, n=40):
    return np.random.default_rng(0).uniform(0.05, 0.95, (dim, n))


def bump(x):
    return np.sin(PI * x).prod(axis=0)


def tilt(a, x):
    return pt.exp((a - 1) * (2 * x[0] - 1))


def conduction(a, n, degree=1):
    """Kirchhoff's transform, `exp(u) - 1`, solves Poisson's equation."""
    x = sensors(2)
    model = pmp.PDE(
        box(2, n, degree),
        flux=lambda p: tilt(a[0], p.x) * pt.exp(a[1] * p.u) * p.grad,
        source=lambda p: 6 * PI**2 * a[2] * bump(p.x),
        dirichlet=lambda x: a[3] * np.log1p(x[0]),
        points=x,
    )
    return model, np.log1p(3 * bump(x) + x[0])


def advection(a, n, degree=1):
    def layer(x):
        return np.expm1(6 * x[0] + 3 * x[1]) / np.exp(9)

    x = sensors(2)
    model = pmp.PDE(
        box(2, n, degree),
        flux=lambda p: a[0] / 6 * p.grad,
        source=lambda p: wind(p.x) - a[1] * p.grad[0] - a[2] / 2 * p.grad[1],
        dirichlet=lambda x: a[3] * layer(x),
        points=x,
    )
    return model, layer(x) + bump(x)


def wind(x):
    """What the advection equation makes of the bump."""
    (s0, s1), (c0, c1) = np.sin(PI * x), np.cos(PI * x)
    return PI**2 / 3 * s0 * s1 + PI * (c0 * s1 + s0 * c1 / 2)


def helmholtz(a, n, degree=1):
    """A plane wave, at a frequency between the square's first two."""

    def wave(x):
        return np.cos(4.8 * x[0] + 3.6 * x[1])

    x = sensors(2)
    model = pmp.PDE(
        box(2, n, degree),
        flux=lambda p: tilt(a[0], p.x) * p.grad,
        source=lambda p: 36 * a[1] * tilt(a[2], p.x[1:]) * p.u,
        dirichlet=lambda x: a[3] * wave(x),
        points=x,
    )
    return model, wave(x)


def stress(p, shear, lame):
    strain = (p.grad + p.grad.transpose(1, 0, 2)) / 2
    return 2 * shear * strain + lame * pt.trace(strain) * np.eye(len(p.x))[:, :, None]


def elasticity(a, n, degree=1, dim=2):
    """A pressure wave and a shear wave, frozen."""
    along, across = np.array([[2.0, 1, 1], [1, -2, 0]])[:, :dim, None]
    squared = (along**2).sum()

    def waves(x):
        phase = (along * x).sum(axis=0)
        return along * np.sin(phase), across * np.cos(phase)

    x = sensors(dim)
    model = pmp.PDE(
        box(dim, n, degree, dim),
        flux=lambda p: stress(p, a[0] * tilt(a[1], p.x), 2 * a[2]),
        source=lambda p: squared * (4 * waves(p.x)[0] + waves(p.x)[1]),
        dirichlet=lambda x: a[3] * sum(waves(x)),
        points=x,
    )
    return model, sum(waves(x)).T


def solid(a, n, degree=1):
    return elasticity(a, n, degree, dim=3)


def fisher(a, n, degree=1, method=None):
    """Ablowitz and Zeppetella's travelling wave."""

    def front(x, t):
        return (1 + np.exp(10 * (x[0] - 0.3) - 5 * t)) ** -2

    x, times = sensors(1, 10), np.array([0.25, 0.5, 0.75, 1])
    model = pmp.PDE(
        box(1, n, degree),
        flux=lambda p: a[0] / 100 * p.grad,
        source=lambda p: 6 * a[1] * tilt(a[2], p.x) * p.u * (1 - p.u),
        dirichlet=front,
        initial=lambda x: front(x, 0) ** a[3],
        times=times,
        method=method or pmp.ImplicitMidpoint(step=1 / n),
        points=x,
    )
    return model, front(x, times[:, None])
