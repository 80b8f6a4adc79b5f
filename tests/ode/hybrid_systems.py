"""Random right-hand sides with switches, corners, pulses and events, and SciPy's answers for them.

A system is a few terms on three states, each in units of its own. Every term is written once, for
both sides. The solver gets the plain formula. The reference is told which side of each switch it
is on, and starts again wherever one changes.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pytensor.tensor as pt
from scipy.integrate import solve_ivp

import pymc_probnum as pmp

N_STATES, END = 3, 20.0
TIMES = np.array([2.3, 7.1, 11.9, 16.3, END])


@dataclass(frozen=True)
class Term:
    """A rate, from time, one state and two parameters `a` and `b`, which lie between 0 and 1.

    Attributes:
        formula: As a user would write it.
        levels: The functions whose signs choose between its pieces.
        piece: The formula, given those signs.
        landmarks: Times around which it changes quickly, or that bracket a narrow window.
    """

    formula: Callable
    levels: Callable = lambda t, x, a, b: []
    piece: Callable | None = None
    landmarks: Callable = lambda a, b: []


def _wave(t, a):
    return np.sin((0.5 + 2 * a) * t)


def _pulse(xp, t, a, b):
    width = 10 ** (-1 - 2 * b)
    return xp.exp(-(((t - END * a) / width) ** 2)) / width


def _shelf(xp, t, a, b):
    rise, fall = (xp.tanh(200 * (t - END * a - lag)) for lag in (0, 0.05 + b / 5))
    return 3 * (rise - fall)


def _hill(x, a, b):
    power = abs(x) ** (0.5 + 3 * b)
    return power / (0.3 + a + power)


def _around(centre, width):
    return centre + width * np.array([-8, -3, -1, 0, 1, 3, 8])


TERMS = {
    "step in time": Term(
        lambda t, x, a, b: pt.switch(t > END * a, b, 0),
        lambda t, x, a, b: [t - END * a],
        lambda t, x, a, b, late: b * late,
    ),
    "season": Term(
        lambda t, x, a, b: pt.sin((0.5 + 2 * a) * t) > 0.1 + 0.85 * b,
        lambda t, x, a, b: [_wave(t, a) - 0.1 - 0.85 * b],
        lambda t, x, a, b, high: 1.0 * high,
        lambda a, b: (np.pi / 2 + 2 * np.pi * np.arange(9)) / (0.5 + 2 * a),
    ),
    "infusions": Term(
        lambda t, x, a, b: 5 * ((t + 1) % (2 + 3 * a) < 0.02 + b / 5),
        lambda t, x, a, b: [
            np.cos(2 * np.pi * (t + 0.99 - b / 10) / (2 + 3 * a))
            - np.cos(2 * np.pi * (0.01 + b / 10) / (2 + 3 * a))
        ],
        lambda t, x, a, b, on: 5.0 * on,
        lambda a, b: (2 + 3 * a) * np.arange(1, 12) - 0.99 + b / 10,
    ),
    "narrow window": Term(
        lambda t, x, a, b: 20 * ((t - END * a) ** 2 < (0.001 + b / 20) ** 2),
        lambda t, x, a, b: [0.001 + b / 20 - abs(t - END * a)],
        lambda t, x, a, b, inside: 20.0 * inside,
        lambda a, b: [END * a],
    ),
    "rectified wave": Term(
        lambda t, x, a, b: b * pt.maximum(pt.sin((0.5 + 2 * a) * t + 1), 0),
        lambda t, x, a, b: [np.sin((0.5 + 2 * a) * t + 1)],
        lambda t, x, a, b, up: b * up * np.sin((0.5 + 2 * a) * t + 1),
    ),
    "threshold": Term(
        lambda t, x, a, b: b * (x > 0.3 + 1.5 * a),
        lambda t, x, a, b: [x - 0.3 - 1.5 * a],
        lambda t, x, a, b, above: b * above,
    ),
    "stairs": Term(
        lambda t, x, a, b: b * pt.minimum(pt.floor(x / (0.4 + a)), 3) / 3,
        lambda t, x, a, b: [x - k * (0.4 + a) for k in (1, 2, 3)],
        lambda t, x, a, b, *passed: b * sum(passed) / 3,
    ),
    "corner": Term(
        lambda t, x, a, b: b * abs(x - 0.3 - a) / (1 + x),
        lambda t, x, a, b: [x - 0.3 - a],
        lambda t, x, a, b, above: b * (2 * above - 1) * (x - 0.3 - a) / (1 + x),
    ),
    "clip": Term(
        lambda t, x, a, b: pt.clip(x, 0.2 + a, 0.4 + a + b) / 2,
        lambda t, x, a, b: [x - 0.2 - a, x - 0.4 - a - b],
        lambda t, x, a, b, low, high: (0.4 + a + b if high else x if low else 0.2 + a) / 2,
    ),
    "pulse": Term(
        lambda t, x, a, b: _pulse(pt, t, a, b),
        piece=lambda t, x, a, b: _pulse(np, t, a, b),
        landmarks=lambda a, b: _around(END * a, 10 ** (-1 - 2 * b)),
    ),
    "shelf": Term(
        lambda t, x, a, b: _shelf(pt, t, a, b),
        piece=lambda t, x, a, b: _shelf(np, t, a, b),
        landmarks=lambda a, b: np.r_[_around(END * a, 0.01), _around(END * a + 0.05 + b / 5, 0.01)],
    ),
    "hill": Term(lambda t, x, a, b: _hill(x, a, b), piece=lambda t, x, a, b: _hill(x, a, b)),
}


@dataclass(frozen=True)
class System:
    """Turnover, `x' = rate * (baseline - x)`, plus terms that each read one state and feed another.

    A dose enters the first state. An event halves the last whenever it rises past a level.

    The parameters are three each of rates, baselines and starts, the dose's time and amount, the
    event's level, and each term's `a`, `b` and gain.
    """

    terms: tuple[tuple[str, int, int], ...]
    has_event: bool

    @classmethod
    def random(cls, rng):
        names = rng.choice(list(TERMS), rng.integers(2, 5), replace=False)
        wiring = [rng.choice(N_STATES, 2, replace=False).tolist() for _ in names]
        return cls(
            tuple((str(n), *w) for n, w in zip(names, wiring, strict=True)), rng.random() < 0.5
        )

    @property
    def n_parameters(self):
        return 12 + 3 * len(self.terms)

    def draw(self, rng):
        """Parameters, and each state's unit."""
        p = rng.uniform(0.03, 0.97, self.n_parameters)
        p[:3] = 10 ** rng.uniform(-1.3, 1, 3)
        p[9], p[11] = END * p[9], 1.05 + p[11]
        if rng.random() < 0.4:  # at rest until something happens
            p[6:9] = p[3:6]
        if rng.random() < 0.2:  # a placebo
            p[10] = 0
        p[14::3] *= rng.random(len(self.terms)) < 0.85
        return p, 10 ** rng.uniform(-12, 12, N_STATES)

    def _slopes(self, t, x, p, rate_of):
        slopes = [p[i] * (p[3 + i] - x[i]) for i in range(N_STATES)]
        for k, (name, source, target) in enumerate(self.terms):
            a, b, gain = (p[12 + 3 * k + i] for i in range(3))
            slopes[target] = slopes[target] + gain * rate_of(k, TERMS[name], t, x[source], a, b)
        return slopes

    def ode(self, p, units, method):
        def rhs(t, y):
            slopes = self._slopes(t, y / units, p, lambda _, term, *at: term.formula(*at))
            return pt.stack(slopes) * units

        event = pmp.Event(lambda t, y: y[2] - p[11] * units[2], lambda t, y: y * [1, 1, 0.5], 1)
        dose = ([p[9]], [[p[10] * units[0], 0, 0]])
        events = [event] if self.has_event else []
        return pmp.ODE(rhs, p[6:9] * units, TIMES, jumps=dose, events=events, method=method)

    def _levels(self, t, x, p):
        return [
            TERMS[name].levels(t, x[source], p[12 + 3 * k], p[13 + 3 * k])
            for k, (name, source, _) in enumerate(self.terms)
        ]

    def reference(self, p):
        """In each state's own unit. None if it chatters."""
        p = p.tolist()
        marks = [
            TERMS[term[0]].landmarks(*p[12 + 3 * k : 14 + 3 * k])
            for k, term in enumerate(self.terms)
        ]
        stops = np.unique(np.concatenate([TIMES, [p[9]], *marks]))
        t, x, rows, n_crossings = 0.0, np.array(p[6:9]), [], 0
        sides = [[level > 0 for level in levels] for levels in self._levels(t, x, p)]
        switches = [(k, j) for k, own in enumerate(sides) for j in range(len(own))]

        def rhs(t, x):
            return self._slopes(t, x.tolist(), p, lambda k, term, *at: term.piece(*at, *sides[k]))

        def watch(function, direction):
            function.terminal, function.direction = True, direction
            return function

        def level(k, j):
            name, source, _ = self.terms[k]
            return lambda t, x: TERMS[name].levels(t, x[source], *p[12 + 3 * k : 14 + 3 * k])[j]

        for stop in stops[(stops > 0) & (stops <= END)]:
            while t < stop:
                events = [watch(level(k, j), -1 if sides[k][j] else 1) for k, j in switches]
                events += [watch(lambda t, x: x[2] - p[11], 1)] * self.has_event
                piece = solve_ivp(rhs, (t, stop), x, "DOP853", events=events, **_TIGHT)
                t, x = piece.t[-1], piece.y[:, -1].copy()
                if piece.status == 0:
                    continue
                if (n_crossings := n_crossings + 1) > 400:
                    return None
                hit = next(i for i, times in enumerate(piece.t_events) if len(times))
                if hit < len(switches):
                    sides[switches[hit][0]][switches[hit][1]] ^= True
                else:
                    x[2] /= 2
                    self._read_sides(sides, 2, t, x, p)
            if stop == p[9]:
                x[0] += p[10]
                self._read_sides(sides, 0, t, x, p)
            if stop in TIMES:
                rows.append(x.copy())
        return np.array(rows)

    def _read_sides(self, sides, state, t, x, p):
        """After `state` has jumped. Only a level that reads the state can have changed side."""
        levels, others = self._levels(t, x, p), self._levels(t, x + np.eye(N_STATES)[state], p)
        for own, now, moved in zip(sides, levels, others, strict=True):
            if now != moved:
                own[:] = [level > 0 for level in now]


# SciPy looks for events only at the ends of its steps, so those must be short.
_TIGHT = {"rtol": 1e-11, "atol": 1e-12, "max_step": 0.25}
