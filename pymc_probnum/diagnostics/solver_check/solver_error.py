"""The solver's error in units of the observation noise, under any likelihood."""

import contextlib
import math

import numpy as np
import pymc as pm
import pytensor
from pytensor.graph import Variable

from pymc_probnum.forward import Solution, unlabelled
from pymc_probnum.inputs import INTERPRETED, current_shape, first_batch
from pymc_probnum.model_graph.evaluate import Draws, one_by_one
from pymc_probnum.model_graph.rewrite import free_parents, substituted, with_inputs
from pymc_probnum.model_graph.swap import Swap, nodes_of, swapped, unchanged

_MIN_COPIES, _MAX_COPIES, _MAX_ENTRIES = 10, 200, 2_000_000


def solver_errors(model: pm.Model, point: Draws, refine: Swap) -> dict[str, float]:
    """Simulate each observed variable from both solvers, with the same random numbers."""
    errors = {}
    for rv in model.observed_RVs:
        others = [x for x in model.basic_RVs if x is not rv]
        plain, refined = (swapped([rv], swap, others)[0] for swap in (unchanged, refine))
        if not nodes_of(Solution, [plain], others):
            continue
        size = math.prod(current_shape(unlabelled(model.rvs_to_values[rv])) or ())
        n_copies = int(np.clip(_MAX_ENTRIES // max(size, 1), _MIN_COPIES, _MAX_COPIES))
        # A likelihood may have no draws, and NumPy refuses the NaN of a failed solve.
        with contextlib.suppress(NotImplementedError, ValueError):
            plain, refined = (_copies(model, x, point, n_copies) for x in (plain, refined))
            noise = refined.std(axis=0)
            gaps = (refined - plain).mean(axis=0)[noise > 0] / noise[noise > 0]
            if gaps.size:
                errors[rv.name] = float(np.sqrt(np.mean(gaps**2)))
    return errors


@np.errstate(all="ignore")
def _copies(model: pm.Model, variable: Variable, point: Draws, n: int) -> np.ndarray:
    """`n` draws of `variable` at `point`, from one solve."""
    parents = free_parents(model, [variable])
    inputs, (variable,) = with_inputs(model, parents, [variable])
    variable = first_batch(variable)
    solutions = [node.outputs[0] for node in nodes_of(Solution, [variable])]
    solve = pytensor.function(inputs, solutions, mode=INTERPRETED, on_unused_input="ignore")
    values = [np.asarray(point[rv][0], rv.dtype) for rv in parents]
    known = zip([*inputs, *solutions], [*values, *solve(*values)], strict=True)
    (variable,) = substituted([variable], {x: x.type.make_constant(value) for x, value in known})
    return one_by_one(model, [variable])({}, n)[0].astype(float)
