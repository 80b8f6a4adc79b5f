"""One problem, measured on both sides in one process."""

import time
from pathlib import Path

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from pymc.model.transform.conditioning import remove_value_transforms

import pymc_probnum as pmp

from ..contestants import PYTHON, compiled
from . import peer

REFERENCE = pmp.Auto(rtol=1e-9, max_steps=1_000_000)


def likelihood_and_gradient(model: pm.Model, point: dict[str, float]) -> np.ndarray:
    """AMICI knows neither the priors nor the transforms to an unbounded space."""
    plain = remove_value_transforms(model)
    values = [plain.rvs_to_values[plain[name]] for name in point]
    likelihood = plain.logp(plain.observed_RVs)
    outputs = [likelihood, *pt.grad(likelihood, values, disconnected_inputs="ignore")]
    mode = PYTHON.including("ode_gradients")
    function = pytensor.function(values, outputs, mode=mode, on_unused_input="ignore")
    return np.array(function(*point.values()))


def measure(path: Path, folder: Path) -> tuple[dict, dict]:
    """Our side, with no option given, and then AMICI's. Imports are timed on neither."""
    import petab.v1  # noqa: F401

    start = peer.processor_seconds()
    gradient = compiled(model := pmp.from_petab(path))
    gradient()
    first, start, calls = peer.processor_seconds() - start, time.process_time(), 0
    while (elapsed := time.process_time() - start) < peer.LEAST_SECONDS:
        gradient()
        calls += 1

    nominal = model.replace_rvs_by_values(model.free_RVs)
    nominal = pytensor.function(model.value_vars, nominal, mode=PYTHON)(**model.initial_point())
    point = {rv.name: float(x) for rv, x in zip(model.free_RVs, nominal, strict=True)}
    result = likelihood_and_gradient(model, point)
    reference = likelihood_and_gradient(pmp.from_petab(path, method=REFERENCE), point)
    they = peer.compare(peer.Peer(path, folder, point), result, reference)
    return {"first": first, "seconds": elapsed / calls}, they
