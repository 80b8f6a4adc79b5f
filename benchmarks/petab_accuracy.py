"""`from_petab` with no solver option, against PEtab's test suite and published log-likelihoods.

`python -m benchmarks.petab_accuracy [FOLDER]`. The folder holds `test_suite/VERSION/CASE/`, and
`problems/NAME/` beside a `reference.json` that has each one's `log_likelihood`.
"""

import json
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pymc as pm
import pytensor
import pytensor.tensor as pt
import yaml

import pymc_probnum as pmp
from benchmarks.multimodal import DATA
from benchmarks.timing import print_table
from pymc_probnum.model_graph.rewrite import substituted

ONE_SOLVE = pytensor.compile.Mode("py", "fast_compile").including("ode_gradients")
# AMICI's tests list -115700.119, which these files do not give, by AMICI either. This value follows
# from the collection's own table of simulated measurements.
CORRECTED = {"Chen_MSB2009": -130591.753}


def nominal_values(path):
    """Of the estimated parameters, on their scales."""
    config = yaml.safe_load(path.read_text())
    (file,) = np.atleast_1d(config.get("parameter_file") or config["parameter_files"])
    table = pd.read_csv(path.parent / file, sep="\t", index_col="parameterId")
    scales = {"lin": float, "log": np.log, "log10": np.log10}
    return {
        name: scales[row.get("parameterScale", "lin")](row["nominalValue"])
        for name, row in table.iterrows()
        if row["estimate"]
    }


def function_of_parameters(model, build):
    """`build(vector, replace)` gives the outputs; `replace` puts the vector into a graph."""
    vector = pt.vector(shape=(len(model.free_RVs),))
    entries = {rv: vector[i] for i, rv in enumerate(model.free_RVs)}
    outputs = build(vector, lambda graph: substituted([graph], entries)[0])
    return pytensor.function([vector], outputs, mode=ONE_SOLVE, on_unused_input="ignore")


def log_likelihood(model, with_gradient=False):
    """As a function of the free variables' values."""
    (rv,) = model.observed_RVs

    def build(vector, replace):
        total = replace(pm.logp(rv, model.rvs_to_values[rv], warn_rvs=False).sum())
        return [total, pt.grad(total, vector)] if with_gradient else total

    return function_of_parameters(model, build)


def gradient_error(function, point, step):
    """Beside central differences of fourth order, as a share of the largest of those.

    They go along each coordinate, or along two random directions if the coordinates are many.
    """
    n = len(point)
    directions = np.eye(n) if n < 6 else np.random.default_rng(0).normal(size=(2, n)) / np.sqrt(n)
    values = [[function(point + k * step * d)[0] for k in (-2, -1, 1, 2)] for d in directions]
    differences = np.dot(values, [1, -8, 8, -1]) / (12 * step)
    return abs(directions @ function(point)[1] - differences).max() / abs(differences).max()


def published(folder, name):
    """The reference log-likelihood, the one found, and the gradient's error."""
    expected = json.loads((folder / "reference.json").read_text())[name]["log_likelihood"]
    expected = CORRECTED.get(name, expected)
    model = pmp.from_petab(path := folder / name / f"{name}.yaml")
    function, point = log_likelihood(model, True), np.array([*nominal_values(path).values()])
    # The nominal values are an optimum, where the gradient would be lost in the solver's error.
    moved = point + 0.02 * np.random.default_rng(1).uniform(size=len(point))
    return expected, function(point)[0], gradient_error(function, moved, step=2e-4)


def _suite_row(folder):
    errors, n_right = [], 0
    for case in sorted(x for x in folder.iterdir() if x.is_dir()):
        solution = yaml.safe_load((case / f"_{case.name}_solution.yaml").read_text())
        model = pmp.from_petab(path := case / f"_{case.name}.yaml")
        found = log_likelihood(model)([*nominal_values(path).values()])
        errors.append(abs(found - solution["llh"]))
        n_right += errors[-1] <= solution["tol_llh"]
    return folder.name, f"{n_right} of {len(errors)}", f"{max(errors):.0e}"


def _published_row(folder, name):
    expected, found, of_gradient = published(folder, name)
    return name, f"{expected:.6f}", f"{abs(found - expected):.0e}", f"{of_gradient:.0e}"


def main(folder):
    versions = sorted((folder / "test_suite").glob("v*"))
    print_table(["version", "within tolerance", "largest error"], map(_suite_row, versions))
    names = json.loads((folder / "problems" / "reference.json").read_text())
    rows = (_published_row(folder / "problems", name) for name in names)
    print_table(["problem", "log-likelihood", "its error", "the gradient's"], rows)


if __name__ == "__main__":
    if (folder := Path(sys.argv[1]) if sys.argv[1:] else DATA / "petab").is_dir():
        main(folder)
    else:
        print(f"Skipped: there is no folder {folder}. Pass one that holds the problems.")
