"""Runs every benchmark, one after another: `python -m benchmarks`. It takes about an hour.

Name modules to run only those, as in `python -m benchmarks interfaces`. CmdStan's comparison,
`stan`, runs only when it is named.
"""

import subprocess
import sys

TIMINGS = (
    "interfaces",
    "features",
    "gradients",
    "high_accuracy",
    "populations",
    "scaling",
    "method_of_lines",
    "systems_biology",
    "work_precision",
    "fem",
    "fem_factorisation",
    "experiments",
    "ngsolve_peer",
    "laplace",
    "quadrature",
    "hand_written",
    "equal_cost",
    "black_box",
)
STUDIES = (
    "mlmc",
    "check_solver",
    "mesh_verdicts",
    "exactness",
    "coverage",
    "modes",
    "quickstart",
    "mesh_coverage",
    "pde_coverage",
    "fem_memory",
    "genz",
    "trust",
    "sharp_modes",
    "filter_gap",
    "integrators",
    "warfarin",
    "petab_accuracy",
)

for name in sys.argv[1:] or (*TIMINGS, *STUDIES):
    print(f"\n## {name}", flush=True)
    subprocess.run([sys.executable, "-m", f"benchmarks.{name}"], check=True)
