"""A model with the same variables as another, but rewritten graphs."""

from collections.abc import Callable, Collection

import pymc as pm
from pytensor.graph import Variable

type Rewrite = Callable[[list[Variable]], list[Variable]]


def rewritten(model: pm.Model, rewrite: Rewrite, without: Collection[Variable] = ()) -> pm.Model:
    """A new model, in which `rewrite` has been applied to all of `model`'s graphs at once.

    What it leaves alone is shared: the data, the dims, and the variables above any change.
    The Deterministics in `without` are left out.
    """
    old = [var for var in model.named_vars.values() if var not in without]
    new = dict(zip(old, rewrite(old), strict=True))
    copy = pm.Model(model=None, check_bounds=model.check_bounds)
    copy._coords, copy._dim_lengths = dict(model.coords), dict(model.dim_lengths)
    for var in old:
        new[var].name = var.name
        copy.add_named_variable(new[var], model.named_vars_to_dims.get(var.name))
    for kind in ("free_RVs", "observed_RVs", "deterministics", "potentials", "data_vars"):
        getattr(copy, kind).extend(new[var] for var in getattr(model, kind) if var in new)
    for rv in model.basic_RVs:
        transform, value = model.rvs_to_transforms[rv], model.rvs_to_values[rv]
        copy.create_value_var(new[rv], default_transform=None, transform=transform, value_var=value)
    for rv, initval in model.rvs_to_initial_values.items():
        copy.rvs_to_initial_values[new[rv]] = initval
    return copy
