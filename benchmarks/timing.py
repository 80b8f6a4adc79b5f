"""Side-by-side timing, and Markdown tables."""

import timeit
from collections.abc import Callable, Iterable, Sequence
from typing import Any


def race(
    calls: dict[str, Callable[[], Any]], budget: float = 0.03, rounds: int = 5
) -> dict[str, float]:
    """Each call's best time in seconds. They take turns, so that drift affects all alike."""
    for call in calls.values():
        call()
    repeats = {
        name: int(budget / timeit.timeit(call, number=1)) + 1 for name, call in calls.items()
    }
    best = dict.fromkeys(calls, float("inf"))
    for _ in range(rounds):
        for name, call in calls.items():
            best[name] = min(best[name], timeit.timeit(call, number=repeats[name]) / repeats[name])
    return best


def duration(seconds: float) -> str:
    unit, factor = ("µs", 1e6) if seconds < 1e-3 else ("ms", 1e3) if seconds < 1 else ("s", 1)
    return f"{seconds * factor:.3g} {unit}"


def ratio(value: float) -> str:
    return f"{value:,.0f}x" if value >= 10 else f"{value:.{1 if value >= 1.5 else 2}f}x"


def print_table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Prints each row as soon as it is ready."""
    print("\n| " + " | ".join(header) + " |\n" + "|---" * len(header) + "|", flush=True)
    for row in rows:
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
