"""The time for a log-density and gradient against the solution's error, beside diffrax.

Run `python -m benchmarks.work_precision [PICTURE]`.
"""

import sys

import diffrax
import matplotlib.pyplot as plt

import pymc_probnum as pmp

from . import contestants as c
from . import problems
from .timing import race

PANELS = [
    (problems.FITZHUGH_NAGUMO, pmp.Tsit5, diffrax.Tsit5()),
    (problems.HODGKIN_HUXLEY, pmp.Tsit5, diffrax.Tsit5()),
    (problems.NETWORK, pmp.Tsit5, diffrax.Tsit5()),
    (problems.HIRES, pmp.Rosenbrock, c.STIFF_SOLVERS["Kvaerno4, chord"]),
]


def draw(axis, problem, kind, peer) -> None:
    curves = {"pymc_probnum": [], "diffrax, faster mode": []}
    for rtol in (1e-4, 1e-6, 1e-8):
        method = kind(rtol, rtol * problem.atol_per_rtol)
        calls, error = c.diffrax_modes(problem, peer, rtol)
        times = race({"ours": c.compiled(c.model(problem, method)), **calls})
        curves["pymc_probnum"].append((c.our_error(problem, method), 1e6 * times.pop("ours")))
        curves["diffrax, faster mode"].append((error, 1e6 * min(times.values())))
    for label, points in curves.items():
        axis.loglog(*zip(*points, strict=True), "o-", label=label)
    axis.set(
        title=f"{problem.name}\n{kind.__name__} and {type(peer).__name__}", xlabel="Relative error"
    )


if __name__ == "__main__":
    figure, axes = plt.subplots(
        1, len(PANELS), figsize=(12, 3.6), sharey=True, layout="constrained"
    )
    for axis, panel in zip(axes, PANELS, strict=True):
        draw(axis, *panel)
    axes[0].set_ylabel("Log-density and gradient (µs)")
    axes[0].legend()
    figure.savefig(sys.argv[1] if sys.argv[1:] else "work-precision.png", dpi=100)
