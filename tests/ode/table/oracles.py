"""Event tables solved without the library: by superposition, and by SciPy with many doses."""

from itertools import pairwise

import numpy as np
import pandas as pd
from scipy.integrate import solve_ivp

COLUMNS = ["id", "time", "evid", "amt", "cmt", "rate", "ii", "addl", "ss"]


def table_of(*rows, **defaults):
    """From dicts. A row with an amount or a steady state is a dose, unless it says otherwise."""
    base = dict.fromkeys(COLUMNS, 0) | {"id": 1, "cmt": 1} | defaults
    return pd.DataFrame([base | {"evid": int("amt" in x or "ss" in x)} | x for x in rows])


def observed(*times, **others):
    return [{"time": time, **others} for time in times]


def oral(t, y, ka, ke):
    return [-ka * y[0], ka * y[0] - ke * y[1]]


def _dose(row, lag, bioavailability, rate, duration):
    """Its lag, amount and length."""
    amount = row.amt * bioavailability.get(row.cmt, 1)
    if row.rate == -2:
        return lag.get(row.cmt, 0), amount, duration[row.cmt]
    speed = rate[row.cmt] if row.rate == -1 else row.rate
    return lag.get(row.cmt, 0), amount, amount / speed if speed else 0


def superposed(table, ka, ke, lag=None, bioavailability=None, rate=None, duration=None):
    """One subject of `oral`. Each mode `exp(-k t)` is summed over the doses."""
    k, modelled = np.array([ka, ke]), [x or {} for x in (lag, bioavailability, rate, duration)]
    modes = {1: np.array([[1, 0], [ka / (ke - ka), ka / (ka - ke)]]), 2: np.diag([0.0, 1.0])}

    def response(age, amount, length):
        if not length:
            return amount * np.exp(-k * age)
        return (
            amount
            / length
            * -np.expm1(-k * min(age, length))
            / k
            * np.exp(-k * max(age - length, 0))
        )

    states, live = [], []
    for now in table.itertuples():
        live = [] if now.evid in (3, 4) or now.ss == 1 else live
        live += [now] if now.evid in (1, 4) else []
        state = np.zeros(2)
        for row in live:
            elapsed = now.time - row.time
            if row.ss and not row.ii:
                speed = modelled[2][row.cmt] if row.rate == -1 else row.rate
                state += modes[row.cmt] @ (speed / k * np.exp(-k * elapsed))
                continue
            delay, amount, length = _dose(row, *modelled)
            earliest = -int((delay + length) / row.ii) - 2 if row.ss else 0
            for n in range(earliest, int(row.addl) + 1):
                age = elapsed - n * row.ii - delay
                if age > 1e-11 or (age > -1e-11 and (n <= 0 or delay > 0)):
                    # All before the earliest have ended too, and make a geometric series.
                    repeats = 1 / -np.expm1(-k * row.ii) if row.ss and n == earliest else 1
                    state += modes[row.cmt] @ (repeats * response(age, amount, length))
        states.append(state)
    return np.array(states)


def random_subject(rng, name, n_rows=10):
    """Times are multiples of a half, so that many rows and doses coincide."""
    rows, time = [], rng.integers(-4, 10) / 2
    for _ in range(n_rows):
        time += rng.choice([0, 0, 0.5, 2, 4, 6, 13])
        row = {"id": name, "time": time, "evid": rng.choice([0, 0, 0, 0, 1, 1, 1, 2, 3, 4])}
        if row["evid"] in (3, 4) and rng.random() < 0.5:
            row["time"] = time = 0.0
        if row["evid"] in (1, 4):
            row |= {"amt": rng.choice([20, 60, 100]), "cmt": rng.choice([1, 2])}
            row |= {"rate": rng.choice([0, 0, 0, 3, 10, 50, -1, -2]), "ii": rng.choice([2, 6, 12])}
            row |= {"addl": rng.choice([0, 0, 1, 4]), "ss": rng.choice([0, 0, 1, 2])}
            if row["ss"] and row["rate"] not in (0, -2) and rng.random() < 0.4:
                row |= {"amt": 0, "ii": 0, "addl": 0}
        rows.append(row)
    return table_of(*rows)


def after_many_doses(rhs, y0, amount, interval, length=0, lag=0, n=300, t0=0):
    """The state just before the next of `n` doses into its first entry."""
    unit, y = np.eye(len(y0))[0], np.array(y0, float)
    starts, end = t0 + lag + interval * np.arange(-n, 0), t0
    stops = np.unique([t0 - n * interval, end, *starts, *(starts + length)])
    stops = stops[stops <= end]
    for a, b in pairwise(stops):
        middle = (a + b) / 2
        running = np.sum((starts < middle) & (middle < starts + length))
        y += unit * amount * (not length and a in starts)
        inflow = unit * running * amount / (length or 1)
        options = {"method": "LSODA", "rtol": 1e-10, "atol": 1e-13}
        y = solve_ivp(lambda t, y, u=inflow: rhs(t, y) + u, (a, b), y, **options).y[:, -1]
    return y
