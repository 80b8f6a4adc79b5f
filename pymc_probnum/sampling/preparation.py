"""What to make of a user's model, before anything is solved."""

from collections.abc import Mapping, Sequence
from typing import Any

import pymc as pm
from pytensor.graph import Apply, Variable

from pymc_probnum.model_graph.copies import rewritten
from pymc_probnum.model_graph.swap import exposed, with_solutions
from pymc_probnum.ode.model import ODE

from .level import is_learnable


def unrefinable(model: pm.Model, variables: Sequence[Variable]) -> list[Variable]:
    """Those that read a solve with no mark, such as its status."""

    def is_refinable(var: Variable) -> bool:
        try:
            outermost_marks([var], model.basic_RVs)
        except ValueError:
            return False
        return True

    return [var for var in variables if not is_refinable(var)]


def prepared(
    model: pm.Model, deterministics: Sequence[Variable], initvals: Any, as_written: bool
) -> pm.Model:
    """A copy with these Deterministics alone, which starts from `initvals`."""
    if not outermost_marks(model.basic_RVs + model.potentials):
        raise ValueError(
            "No random variable or potential of the model depends on a forward model, so there "
            "is no solver to account for. Use pm.sample, or give solve() to a likelihood."
        )
    left_out = [x for x in model.deterministics if x not in deterministics]
    copy = rewritten(model, (lambda graphs: graphs) if as_written else exposed, left_out)
    if not isinstance(initvals, Mapping | None):  # one for each chain
        initvals = initvals[0]
    for key, value in (initvals or {}).items():
        name = getattr(key, "name", key)
        if copy.named_vars.get(name) not in copy.free_RVs:
            raise ValueError(f"`initvals` has {name!r}, which is no free variable of the model.")
        copy.rvs_to_initial_values[copy[name]] = value
    return copy


def learnt_marks(model: pm.Model) -> list[Apply]:
    """The solves whose error is worth learning.

    An ODE's is not: a method of higher order is accurate at a few times a crude one's cost.
    """
    found = outermost_marks(model.basic_RVs + model.potentials)
    return [x for x in found if not isinstance(x.op.forward, ODE) and is_learnable(model, x)]


def outermost_marks(graphs: list[Variable], blockers: Sequence[Variable] = ()) -> list[Apply]:
    """Those that are no part of another forward model. Refuses a solve that has none."""
    found = []

    def note(mark: Apply) -> Variable:
        found.append(mark)
        return mark.outputs[0]

    with_solutions(graphs, note, blockers)
    return found
