"""Ordinary differential equations. The exact solutions are closed forms, or SciPy's DOP853."""

import numpy as np
import pytensor.tensor as pt
from scipy.integrate import solve_ivp
from scipy.special import expit, wrightomega

import pymc_probnum as pmp

from .case import BINOMIAL, LOG_NORMAL, NEGATIVE_BINOMIAL, POISSON, STUDENT, Case, Hierarchy

TEN, TWENTY, DAYS = np.arange(1.0, 11), np.arange(1.0, 21), np.arange(1.0, 91)
HOURS = np.array([0.5, 1, 2, 3, 4, 6, 8, 12, 16, 24])
HALF_YEARS = np.arange(1, 21) * 182.5
SEASON = np.arcsin(0.9) / (2 * np.pi) * 365 * np.array([1, -1]) + [0, 182.5]  # its first, last day


def integrated(rhs, y0, times, *columns):
    """The solutions for all the rows of parameters at once, as `(row, time, entry)`."""
    # Rows so far out that they hold no mass must not set the step for all.
    args = [x[:, 0].clip(*np.median(x) * np.array([1 / 20, 20])) for x in columns]
    start = np.array(y0, float)[:, None] * np.ones_like(args[0])

    def stacked(t, y):
        return np.concatenate(rhs(t, y.reshape(start.shape), *args))

    run = solve_ivp(stacked, (0, times[-1]), start.ravel(), "DOP853", times, rtol=1e-8, atol=1e-13)
    return run.y.reshape(*start.shape, -1).transpose(1, 2, 0)


def by_scipy(name, rhs, y0, times, seen, method, truth, *rest):
    """A case that observes the entries `seen`."""
    return Case(
        name,
        lambda *args: pmp.ODE(rhs, y0, times, args=args, method=method).solve()[:, seen],
        lambda *args: integrated(rhs, y0, times, *args)[:, :, seen].reshape(len(args[0]), -1),
        truth,
        *rest,
    )


def decay(t, y, k):
    return -k * y


def saturable(t, y, vmax, km):
    return -vmax * y / (km + y)


def logistic(t, y, rate, capacity):
    return rate * y * (1 - y / capacity)


def logistic_curve(rate, capacity, start=1.0):
    return capacity * expit(rate * TEN - np.log(capacity / start - 1))


def fitzhugh_nagumo(t, y, a, b, c):
    return [c * (y[0] - y[0] ** 3 / 3 + y[1]), -(y[0] - a + b * y[1]) / c]


def seir(t, y, beta, sigma, gamma):
    return [-beta * y[0] * y[2], beta * y[0] * y[2] - sigma * y[1], sigma * y[1] - gamma * y[2]]


def lotka_volterra(t, y, birth, predation, death, growth):
    return [y[0] * (birth - predation * y[1]), y[1] * (growth * y[0] - death)]


def oral(t, y, ka, ke):
    return [-ka * y[0], ka * y[0] - ke * y[1]]


def bateman(times, ka, ke):
    return ka / (ka - ke) * (np.exp(-ke * times) - np.exp(-ka * times))


def windows(times, starts, ends, inflow, k):
    """The solution from 0 of y' = inflow - k y inside the windows, and y' = -k y outside."""
    since_start, since_end = ((times[:, None] - x).clip(0) for x in (starts, ends))
    rates = k[..., None]
    return inflow / k * (np.exp(-rates * since_end) - np.exp(-rates * since_start)).sum(axis=-1)


def season(t, y, inflow, k):
    return inflow * (pt.sin(2 * np.pi * t / 365) > 0.9) - k * y


def infusions(t, y, inflow, k):
    return inflow * ((pt.maximum(t - 7, 0) % 24 < 0.5) & (t > 7)) - k * y


def pulse(t, y, amount, k):
    return amount * pt.exp(-(((t - 37) / 0.02) ** 2) / 2) / (0.02 * np.sqrt(2 * np.pi)) - k * y


def after_pulse(amount, k):
    since = 10 * TEN - 37
    return np.exp(-k * 10 * TEN) + (since > 0) * amount * np.exp(-k * since + (0.02 * k) ** 2 / 2)


def turnover(t, y, baseline, k, effect):
    drug, response = y
    return [-0.2 * drug, baseline * k * (1 - effect * drug / (1 + drug)) - k * response]


def run_in(baseline, k, effect):
    """At rest for 100 hours, and then a dose."""
    args, dose = (baseline, k, effect), ([100], [[5, 0]])
    return pmp.ODE(turnover, [0, baseline], 100 + HOURS, args=args, jumps=dose).solve()[:, 1]


def after_run_in(baseline, k, effect):
    return baseline * integrated(turnover, [5, 1], HOURS, baseline**0, k, effect)[..., 1]


def hill(t, y, ka, n):
    power = (y[1] / 10) ** n
    return [-ka * y[0], ka * y[0] - 0.2 * y[1], 1 - power / (2**n + power) - y[2]]


def hill_effect(ka, n):
    def rhs(t, y, ka, n):
        return hill(t, [y[0], y[1].clip(0), y[2]], ka, n)

    return integrated(rhs, [100, 0, 1], HOURS, ka, n)[..., 2]


def outbreak(t, y, beta, gamma):
    infections = beta * y[0] * y[1] / 763
    return [-infections, infections - gamma * y[1], infections]


def daily_cases(days, **options):
    def solve(*args):
        return pmp.ODE(outbreak, [762, 1, 0], days, args=args, accumulators=[2], **options).solve()

    def exact(*args):
        total = integrated(outbreak, [762, 1, 0], days, *args)[..., 2]
        return np.diff(total, prepend=0).clip(1e-12)

    return lambda *args: solve(*args)[:, 2], exact


def dropped(gravity, bounce):
    landing = pmp.Event(lambda t, y: y[0], lambda t, y: [0, -bounce * y[1]], direction=-1)
    method = pmp.Euler(step=0.05)
    ball = pmp.ODE(lambda t, y: [y[1], -gravity], [1, 0], TEN / 4, events=landing, method=method)
    return ball.solve()[:, 0]


def bounces(gravity, bounce):
    """The height is the highest of the parabolas that follow each landing."""
    speed, start = np.sqrt(2 * gravity), np.sqrt(2 / gravity)
    height = 1 - gravity * (TEN / 4) ** 2 / 2
    for _ in range(20):
        speed, since = bounce * speed, TEN / 4 - start
        height = np.maximum(height, speed * since - gravity * since**2 / 2)
        start = start + 2 * speed / gravity
    return height


def subjects(rates):
    rows = {"times": np.tile(TEN[:5], 4), "subject": np.repeat(np.arange(4), 5)}
    method = pmp.Euler(step=0.5)
    return pmp.ODE.batch(decay, np.full(4, 10), **rows, args=(rates,), method=method).solve()


def lagged(ka, ke, lag):
    dose, method = ([lag], [[10, 0]]), pmp.Heun(step=1)
    return pmp.ODE(oral, [0, 0], HOURS[1:], args=(ka, ke), jumps=dose, method=method).solve()[:, 1]


def scalar(rhs, y0, times, **options):
    return lambda *args: pmp.ODE(rhs, y0, times, args=args, **options).solve()


def blood(method):
    def solve(ka, ke, dose):
        return pmp.ODE(oral, [dose, 0], HOURS, args=(ka, ke), method=method).solve()[:, 1]

    return solve, lambda ka, ke, dose: dose * bateman(HOURS, ka, ke)


NERVE = fitzhugh_nagumo, [-1, 1], TWENTY, [0, 1]
CASES = [
    Case(
        "Decay, Euler 1",
        lambda k, y0: pmp.ODE(decay, y0, TEN, args=(k,), method=pmp.Euler(step=1)).solve(),
        lambda k, y0: y0 * np.exp(-k * TEN),
        {"k": 0.5, "y0": 2},
        0.01,
    ),
    Case(
        "Saturable elimination, implicit Euler 1",
        scalar(saturable, 10, TEN, method=pmp.ImplicitEuler(step=1)),
        lambda vmax, km: km * wrightomega(np.log(10 / km) + (10 - vmax * TEN) / km),
        {"vmax": 2, "km": 1.5},
        0.005,
    ),
    by_scipy(
        "FitzHugh-Nagumo, Euler 1/3", *NERVE, pmp.Euler(step=1 / 3), dict(a=0.2, b=0.2, c=3), 0.05
    ),
    by_scipy(
        "FitzHugh-Nagumo, implicit Euler 1/3",
        *NERVE,
        pmp.ImplicitEuler(step=1 / 3),
        {"a": 0.2, "b": 0.2, "c": 3},
        0.05,
    ),
    by_scipy(
        "SEIR, Heun 1",
        seir,
        [0.99, 0, 0.01],
        2 * TWENTY,
        [2],
        pmp.Heun(step=1),
        {"beta": 1.2, "sigma": 0.5, "gamma": 0.3},
        2e-4,
    ),
    by_scipy(
        "Lotka-Volterra, Heun 1, log-normal",
        lotka_volterra,
        [34, 6],
        TWENTY,
        [0, 1],
        pmp.Heun(step=1),
        {"birth": 0.55, "predation": 0.028, "death": 0.8, "growth": 0.024, "noise": 0.15},
        None,
        LOG_NORMAL,
    ),
    Case(
        "Seasons, default method",
        scalar(season, 0, HALF_YEARS),
        lambda *args: windows(HALF_YEARS, *np.add.outer(SEASON, 365 * np.arange(10)), *args),
        {"inflow": 1, "k": 0.002},
        1.0,
    ),
    Case(
        "Daily infusions, rtol 0.1",
        scalar(infusions, 0, 10 * TEN, method=pmp.Tsit5(rtol=0.1)),
        lambda *args: windows(10 * TEN, *np.add.outer([7, 7.5], 24 * np.arange(5)), *args),
        {"inflow": 2, "k": 0.15},
        0.002,
    ),
    Case(
        "A narrow pulse, RK4 5",
        scalar(pulse, 1, 10 * TEN, method=pmp.RK4(step=5)),
        after_pulse,
        {"amount": 1, "k": 0.02},
        0.02,
    ),
    Case("Run-in, default method", run_in, after_run_in, dict(b=9.7, k=2.3, e=0.7), 0.1),
    Case(
        "Hill exponent 0.7, default method",
        lambda *args: pmp.ODE(
            hill, [0, 0, 1], HOURS, args=args, jumps=([0], [[100, 0, 0]])
        ).solve()[:, 2],
        hill_effect,
        {"ka": 1.2, "n": 0.7},
        0.03,
    ),
    Case(
        "Daily cases, default method, negative binomial",
        *daily_cases(DAYS),
        {"beta": 1.7, "gamma": 0.5, "dispersion": 10},
        None,
        NEGATIVE_BINOMIAL,
    ),
    Case(
        "Daily cases, Euler 1, Poisson",
        *daily_cases(TWENTY, method=pmp.Euler(step=1)),
        {"beta": 1.2, "gamma": 0.4},
        1,
        POISSON,
    ),
    Case(
        "Flip-flop, Euler 0.5",
        *blood(pmp.Euler(step=0.5)),
        {"ka": 0.3, "ke": 0.2, "dose": 10},
        0.005,
        other_modes=((0.2, 0.3, 15),),
    ),
    Case(
        "Stiff absorption, implicit midpoint 0.5",
        *blood(pmp.ImplicitMidpoint(step=0.5)),
        {"ka": 40, "ke": 0.2, "dose": 10},
        0.05,
    ),
    Case(
        "A lagged dose, Heun 1",
        lagged,
        lambda ka, ke, lag: 10 * bateman((HOURS[1:] - lag).clip(0), ka, ke),
        {"ka": 1.0, "ke": 0.15, "lag": 0.4},
        0.05,
    ),
    Case(
        "Logistic growth, Euler 1, Student",
        scalar(logistic, 1, TEN, method=pmp.Euler(step=1)),
        logistic_curve,
        {"rate": 0.9, "capacity": 50, "noise": 0.5},
        None,
        STUDENT,
    ),
    Case(
        "Seroprevalence, Euler 1, binomial",
        scalar(lambda t, y, on, off: on * (1 - y) - off * y, 0, TEN, method=pmp.Euler(step=1)),
        lambda on, off: on / (on + off) * -np.expm1(-(on + off) * TEN),
        {"on": 0.4, "off": 0.1},
        1000,
        BINOMIAL,
    ),
    Case("Bouncing ball, Euler 0.05", dropped, bounces, {"gravity": 2, "bounce": 0.7}, 0.01),
    Hierarchy(
        "Hierarchical batch, Euler 0.5",
        subjects,
        lambda median, spread, *own: np.hstack([10 * np.exp(-k * TEN[:5]) for k in own]),
        {"median": 0.5, "spread": 0.3, "a": 0.35, "b": 0.45, "c": 0.6, "d": 0.7},
        0.1,
    ),
]
