"""ODE inverse problems, each written once for NumPy, PyTensor and JAX (`xp`)."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
from scipy.integrate import solve_ivp

PRIOR_SD = 0.5  # of each parameter's logarithm


@dataclass(frozen=True, eq=False)
class Problem:
    """Log-normal priors about `theta`, and Gaussian noise of 5% of each state's range."""

    name: str
    rhs: Callable[..., Any]  # (xp, t, y, theta)
    y0: np.ndarray
    theta: np.ndarray
    times: np.ndarray
    stiff: bool = False
    atol_per_rtol: float = 1.0

    def field(self, xp: Any) -> Callable[..., Any]:
        return partial(self.rhs, xp)

    @cached_property
    def exact(self) -> np.ndarray:
        return solve_ivp(
            self.field(np),
            (0, self.times[-1]),
            self.y0,
            method="LSODA" if self.stiff else "DOP853",
            t_eval=self.times,
            args=(self.theta,),
            rtol=1e-12,
            atol=1e-13 * self.atol_per_rtol,
        ).y.T

    @cached_property
    def size(self) -> np.ndarray:
        return abs(self.exact).max(0)

    @property
    def sigma(self) -> np.ndarray:
        return 0.05 * self.size

    @cached_property
    def data(self) -> np.ndarray:
        return self.exact + self.sigma * np.random.default_rng(0).normal(size=self.exact.shape)

    def error(self, solution: Any) -> float:
        """The largest error, relative to each state's largest value."""
        return float((abs(np.asarray(solution) - self.exact) / self.size).max())


def _problem(name: str, rhs: Callable, y0: Any, theta: Any, times: Any, **options: Any) -> Problem:
    return Problem(name, rhs, *(np.array(x, float) for x in (y0, theta, times)), **options)


def _fitzhugh_nagumo(xp, t, z, p):
    return [p[2] * (z[0] - z[0] ** 3 / 3 + z[1]), -(z[0] - p[0] + p[1] * z[1]) / p[2]]


def _lotka_volterra(xp, t, z, p):
    return [(p[0] - p[1] * z[1]) * z[0], (-p[2] + p[3] * z[0]) * z[1]]


def _rober(xp, t, y, k):
    slow, fast, back = k[0] * y[0], k[1] * y[1] ** 2, k[2] * y[1] * y[2]
    return [back - slow, slow - back - fast, fast]


def _hires(xp, t, y, k):
    binding = k[3] * y[5] * y[7]
    return [
        -k[0] * y[0] + k[1] * y[1] + k[2] * y[2] + 0.0007,
        k[0] * y[0] - 8.75 * y[1],
        -10.03 * y[2] + k[1] * y[3] + 0.035 * y[4],
        k[2] * y[1] + k[0] * y[2] - 1.12 * y[3],
        -1.745 * y[4] + k[1] * (y[5] + y[6]),
        -binding + 0.69 * y[3] + k[0] * y[4] - k[1] * y[5] + 0.69 * y[6],
        binding - 1.81 * y[6],
        -binding + 1.81 * y[6],
    ]


def _boehm(xp, t, y, k):
    """STAT5's dimers, after Boehm and others (J. Proteome Research 13, 2014)."""
    a, b, aa, ab, bb, nuclear_aa, nuclear_ab, nuclear_bb = (y[i] for i in range(8))
    binding, volumes = k[5] * 1.25e-7 * xp.exp(-k[0] * t), 1.4 / 0.45
    made = binding * a * a, binding * a * b, binding * b * b
    entering = k[4] * aa, k[3] * ab, k[4] * bb
    leaving = k[2] * nuclear_aa, k[1] * nuclear_ab, k[2] * nuclear_bb
    return [
        (2 * leaving[0] + leaving[1]) / volumes - 2 * made[0] - made[1],
        (2 * leaving[2] + leaving[1]) / volumes - 2 * made[2] - made[1],
        *(new - gone for new, gone in zip(made, entering, strict=True)),
        *(volumes * new - gone for new, gone in zip(entering, leaving, strict=True)),
    ]


def _hodgkin_huxley(xp, t, y, g):
    v, m, h, n = y[0], y[1], y[2], y[3]
    currents = g[0] * m**3 * h * (v - 50) + g[1] * n**4 * (v + 77) + g[2] * (v + 54.4)
    return [
        g[3] - currents,
        0.1 * (v + 40) / (1 - xp.exp(-(v + 40) / 10)) * (1 - m) - 4 * xp.exp(-(v + 65) / 18) * m,
        0.07 * xp.exp(-(v + 65) / 20) * (1 - h) - h / (1 + xp.exp(-(v + 35) / 10)),
        0.01 * (v + 55) / (1 - xp.exp(-(v + 55) / 10)) * (1 - n)
        - 0.125 * xp.exp(-(v + 65) / 80) * n,
    ]


_AGES = 8
_CONTACTS = np.exp(-abs(np.arange(_AGES)[:, None] - np.arange(_AGES)) / 2) / 3


def _seir(xp, t, y, p):
    s, e, i = (y[k * _AGES : (k + 1) * _AGES] for k in range(3))
    infections = p[2:] * s * xp.dot(_CONTACTS, i)
    return xp.concatenate([-infections, infections - p[0] * e, p[0] * e - p[1] * i, p[1] * i])


_SPECIES = 20
_REACTIONS = [np.random.default_rng(i).permutation(_SPECIES)[:4].tolist() for i in range(30)]


def _network(xp, t, y, k):
    """Thirty reactions A + B -> C + D under mass action, written species by species."""
    change = [0.0] * _SPECIES
    for j, (a, b, c, d) in enumerate(_REACTIONS):
        rate = k[j] * y[a] * y[b]
        for species, sign in ((a, -1), (b, -1), (c, 1), (d, 1)):
            change[species] = change[species] + sign * rate
    return change


def _lorenz96(xp, t, x, forcing):
    return (xp.roll(x, -1) - xp.roll(x, 2)) * xp.roll(x, 1) - x + forcing


def lorenz96(n: int, end: float = 2.0, per_state: bool = False) -> Problem:
    y0 = 2 + 3 * np.random.default_rng(1).normal(size=n)
    rhs = _lorenz96 if per_state else lambda xp, t, x, p: _lorenz96(xp, t, x, p[0])
    forcing = np.full(n if per_state else 1, 8.0)
    return _problem(f"Lorenz-96 ({n})", rhs, y0, forcing, np.linspace(end / 10, end, 10))


_YEARS = np.arange(1, 21)
FITZHUGH_NAGUMO = _problem("FitzHugh-Nagumo", _fitzhugh_nagumo, [-1, 1], [0.2, 0.2, 3], _YEARS)
LOTKA_VOLTERRA = _problem(
    "Lotka-Volterra", _lotka_volterra, [34, 6], [0.55, 0.028, 0.8, 0.024], _YEARS
)
ROBER = _problem(
    "ROBER",
    _rober,
    [1, 0, 0],
    [0.04, 3e7, 1e4],
    np.logspace(-3, 11, 15),
    stiff=True,
    atol_per_rtol=1e-12,
)
HIRES = _problem(
    "HIRES",
    _hires,
    [1, 0, 0, 0, 0, 0, 0, 0.0057],
    [1.71, 0.43, 8.32, 280],
    np.linspace(0, 321.8122, 11)[1:],
    stiff=True,
    atol_per_rtol=1e-4,
)
BOEHM = _problem(
    "Boehm",
    _boehm,
    [207.6 * 0.693, 207.6 * 0.307, 0, 0, 0, 0, 0, 0],
    [0.02698, 1e-5, 0.00617, 0.01637, 97749, 15767],
    [2.5, 5, 10, 15, 20, 30, 40, 50, 60, 80, 100, 120, 160, 200, 240],
    stiff=True,
    atol_per_rtol=1e-4,
)
HODGKIN_HUXLEY = _problem(
    "Hodgkin-Huxley", _hodgkin_huxley, [-65, 0.05, 0.6, 0.32], [120, 36, 0.3, 10], np.arange(1, 51)
)
SEIR = _problem(
    "SEIR by age (32)",
    _seir,
    np.repeat([0.999, 0, 0.001, 0], _AGES),
    [0.3, 0.2, *np.linspace(0.6, 0.4, _AGES)],
    np.arange(5, 101, 5),
    atol_per_rtol=1e-3,
)
NETWORK = _problem(
    "Reaction network (20)",
    _network,
    np.random.default_rng(2).uniform(0.5, 1.5, _SPECIES),
    np.random.default_rng(3).uniform(0.2, 1, len(_REACTIONS)),
    np.arange(1, 21) / 4,
)
