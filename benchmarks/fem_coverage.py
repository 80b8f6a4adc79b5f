"""Do the default intervals hold the truth on coarse meshes, and what do they cost?

python -m benchmarks.fem_coverage [coverage | cost] [--datasets 400] [--only WORD]
"""

import argparse
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import skfem
from pytensor.compile.mode import Mode

import pymc_probnum as pmp
from benchmarks.timing import duration, print_table, race

TRUTH = np.array([0.4, -0.6, 0.5, -0.3])
LINE_SENSORS = np.linspace(0.05, 0.95, 15)
SQUARE_SENSORS = np.reshape(np.meshgrid(*[np.arange(1, 6) / 6] * 2), (2, -1))


def basis_of(shape, n, degree):
    x = np.linspace(0, 1, n + 1)
    if shape == "Line":
        mesh = skfem.MeshLine(x)
    else:
        mesh = getattr(skfem, f"Mesh{shape}").init_tensor(x, x)
    return skfem.Basis(mesh, getattr(skfem, f"Element{shape}{'P' * (shape != 'Quad')}{degree}")())


def waves(theta, x):
    if len(x) == 1:
        return pt.exp(theta @ np.cos(np.pi * np.arange(4)[:, None] * x[0]))
    cx, cy = np.cos(np.pi * x)
    return pt.exp(theta @ np.stack([1 + 0 * cx, cx, cy, cx * cy]))


def blocks(theta, x, cuts=(0.5, 0.5)):
    if len(x) == 1:
        return pt.exp(theta)[(4 * x[0]).astype(int)]
    return pt.exp(theta)[(x[0] > cuts[0]) + 2 * (x[1] > cuts[1])]


def steady(shape, field, theta, n, degree, per_element=False):
    basis, coefficient = basis_of(shape, n, degree), partial(field, theta)
    if per_element:
        coefficient = coefficient(basis.mesh.p[:, basis.mesh.t].mean(axis=1))
    points = LINE_SENSORS if shape == "Line" else SQUARE_SENSORS
    return pmp.Diffusion(basis, coefficient=coefficient, source=10, points=points)


def cooling(theta, n, degree):
    method = pmp.ImplicitEuler if degree == 1 else pmp.ImplicitMidpoint
    return pmp.Heat(
        basis_of("Line", n, degree),
        coefficient=partial(waves, theta),
        initial=lambda x: np.sin(np.pi * x[0]),
        times=np.linspace(0.02, 0.2, 10),
        points=LINE_SENSORS[::2],
        method=method(step=0.16 / n),
    )


def quadrature(theta, n, degree):
    """A simulator: the integral of the field from 0 to each sensor, by a Gauss rule on n cells."""
    nodes, weights = np.polynomial.legendre.leggauss(degree)

    def integrals(cells):
        x = LINE_SENSORS[:, None, None] * (np.arange(cells)[:, None] + (nodes + 1) / 2) / cells
        values = waves(theta, x.reshape(1, -1)).reshape((len(LINE_SENSORS), -1))
        return values @ np.tile(weights / 2, cells) * LINE_SENSORS / cells

    return pmp.Simulator(integrals, order=2 * degree, resolution=n)


@dataclass(frozen=True)
class Case:
    name: str
    forward: Callable  # of the parameters, the cells along a side, and the degree
    n: int
    sigma: float


CASES = [
    Case("1-D, smooth, 8 P1", partial(steady, "Line", waves), 8, 0.002),
    Case("1-D, layers, 8 P1", partial(steady, "Line", blocks, per_element=True), 8, 0.002),
    Case("2-D, smooth, 8 x 8 P1", partial(steady, "Tri", waves), 8, 0.002),
    Case("2-D, smooth, 16 x 16 P1", partial(steady, "Tri", waves), 16, 0.0005),
    Case("2-D, blocks, 8 x 8 Q1", partial(steady, "Quad", blocks, per_element=True), 8, 0.002),
    Case("2-D, blocks, 16 x 16 Q1", partial(steady, "Quad", blocks, per_element=True), 16, 0.0005),
    Case(
        "2-D, jumps inside elements, 8 x 8 P1",
        partial(steady, "Tri", partial(blocks, cuts=(0.4, 0.6))),
        8,
        0.002,
    ),
    Case("Heat, 16 P1, 20 Euler steps", cooling, 16, 0.001),
    Case("Simulator, midpoint rule, 3 cells", quadrature, 3, 0.0005),
]
FITS = {  # the mesh's refinement, the degree, and whether the likelihood is inflated
    "plain": (1, 1, False),
    "inflated": (1, 1, True),
    "plain, h / 2": (2, 1, False),
    "plain, h / 4": (4, 1, False),
    "plain, higher order": (1, 2, False),
}


@cache
def exact(case):
    return case.forward(pt.constant(TRUTH), 160, 2).solve().eval(mode=Mode("py", None))


def model_of(case, refinement, degree, inflated):
    with pm.Model() as model:
        forward = case.forward(pm.Normal("theta", shape=4), refinement * case.n, degree)
        if inflated:
            pmp.InflatedNormal("y", forward, sigma=case.sigma, observed=exact(case))
        else:
            pm.Normal("y", forward.solve(), case.sigma, observed=exact(case))
    return model


def coverage_row(case, datasets):
    row = [case.name, case.sigma]
    for fit in FITS.values():
        study = pmp.coverage_study(
            model_of(case, *fit),
            {"theta": TRUTH},
            n_datasets=datasets,
            reference=lambda _: pmp.Simulator(lambda _: exact(case), order=1, resolution=1),
            progressbar=False,
            random_seed=0,
        )
        sd, error = np.sqrt((study.table[["sd", "error"]] ** 2).mean())
        row.append(f"{study.joint_coverage:.0%}, {error:.2g}")
        if fit is FITS["inflated"]:
            widths = f"{sd / error:.1f} ({(study.table.sd / study.table.error).max():.1f})"
    return [*row, widths]


def cost_row(case):
    calls = {}
    for name, fit in FITS.items():
        model = model_of(case, *fit)
        gradient = model.compile_fn([model.logp(), model.dlogp()], point_fn=False)
        calls[name] = partial(gradient, TRUTH)
    return [case.name, *map(duration, race(calls).values())]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", nargs="?", choices=["coverage", "cost"])
    parser.add_argument("--datasets", type=int, default=400)
    parser.add_argument("--only", default="", help="run the cases whose names hold this")
    options = parser.parse_args()
    cases = [case for case in CASES if options.only in case.name]
    if options.table != "cost":
        header = ["coverage, error", "noise sd", *FITS, "inflated sd / error (worst parameter)"]
        print_table(header, (coverage_row(case, options.datasets) for case in cases))
    if options.table != "coverage":
        print_table(["log-density and gradient", *FITS], map(cost_row, cases))
