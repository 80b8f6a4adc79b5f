"""Several posteriors side by side, against the truth or a reference."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from pymc_probnum.model_graph.labels import columns, entries, labelled_like, posterior_of

from .distances import hellinger


def compare_posteriors(
    fits: Mapping[Any, Any],
    *,
    truth: Any = None,
    reference: Any = None,
    prob: float = 0.95,
    var_names: Any = None,
) -> pd.DataFrame:
    """A table with one row for each parameter and fit.

    | Column | Meaning |
    |---|---|
    | `mean`, `sd` | The posterior's |
    | `lower`, `upper` | Its equal-tailed interval |
    | `inflation` | `sd` over the reference's, or without one, over the first fit's |
    | `truth`, `covered` | The true value, and whether the interval holds it |
    | `bias` | `(mean - truth) / sd`; without a truth, the reference's mean stands in |
    | `hellinger` | The distance to the reference's marginal, with both taken as normal |

    Args:
        fits: What `pm.sample` returned, by label.
        truth: True values by name, for all the variables or some.
        reference: A trusted fit, or the label of one in `fits`.
        prob: The probability in each interval.
        var_names: The variables to compare; by default those that all the fits have.
    """
    require_probability(prob)
    posteriors = shared_posteriors(fits, var_names)
    draws = {label: columns(posterior) for label, posterior in posteriors.items()}
    first = next(iter(posteriors.values()))
    if isinstance(reference, xr.DataTree | xr.Dataset):
        trusted = posterior_of(reference)
        base = columns(trusted[_common([first, trusted])])
    elif reference is None or reference in draws:
        base = draws[next(iter(draws)) if reference is None else reference]
    else:
        raise ValueError(f"`reference` is {reference!r}; pass a fit, or one of {list(draws)}.")
    true = entries(true_values({} if truth is None else truth, fits, first))

    tables = {}
    for label, x in draws.items():
        table = pd.DataFrame({"mean": x.mean(), "sd": x.std()})
        table["lower"], table["upper"] = x.quantile((1 - prob) / 2), x.quantile((1 + prob) / 2)
        table["inflation"] = table["sd"] / base.std()
        if truth is not None:
            table["truth"] = true
            table["bias"] = (table["mean"] - true) / table["sd"]
            covered = table["truth"].between(table["lower"], table["upper"])
            known = table["truth"].notna()
            table["covered"] = covered if known.all() else covered.astype("boolean").where(known)
        elif reference is not None:
            table["bias"] = (table["mean"] - base.mean()) / table["sd"]
        if reference is not None:
            varying = [n for n in x if n in base and x[n].std() > 0 and base[n].std() > 0]
            table["hellinger"] = pd.Series({n: hellinger(x[n], base[n]) for n in varying})
        tables[label] = table
    order = list(dict.fromkeys(name for x in draws.values() for name in x))
    index = [(name, label) for name in order for label, x in draws.items() if name in x]
    joined = pd.concat(tables.values(), keys=range(len(tables)))
    places = {label: i for i, label in enumerate(tables)}
    joined = joined.loc[[(places[label], name) for name, label in index]]
    return joined.set_axis(pd.MultiIndex.from_tuples(index, names=["parameter", "fit"]))


def require_probability(*probs: float) -> None:
    for prob in probs:
        if not 0 < prob < 1:
            raise ValueError(f"`prob` is {prob}, but must lie between 0 and 1, such as 0.95.")


def shared_posteriors(fits: Mapping[Any, Any], var_names: Any) -> dict[Any, xr.Dataset]:
    """Each fit's draws of `var_names`, or of the variables that all of them have."""
    if isinstance(fits, xr.DataTree | xr.Dataset) or not isinstance(fits, Mapping) or not fits:
        raise TypeError('`fits` must be a dict with at least one fit, as in {"coarse": idata}.')
    posteriors = {label: posterior_of(fit) for label, fit in fits.items()}
    common = _common(list(posteriors.values()))
    names = common if var_names is None else np.atleast_1d(var_names).tolist()
    if missing := [name for name in names if name not in common]:
        raise ValueError(f"`var_names` has {missing}, but the fits share only {common}.")
    return {label: posterior[names] for label, posterior in posteriors.items()}


def _common(posteriors: list[xr.Dataset]) -> list[Any]:
    names = [name for name in posteriors[0].data_vars if all(name in x for x in posteriors)]
    if not names:
        held = [list(x.data_vars) for x in posteriors]
        raise ValueError(f"The fits have no variable in common; they hold {held}.")
    return names


def true_values(truth: Any, fits: Mapping[Any, Any], posterior: xr.Dataset) -> xr.Dataset:
    """`truth`, labelled like the variables of `posterior`. Entries that it lacks are NaN."""
    if not isinstance(truth, Mapping | pd.Series):
        raise TypeError(f"`truth` is a {type(truth).__name__}; pass a dict such as {{'a': 0.2}}.")
    known = list(dict.fromkeys(name for fit in fits.values() for name in posterior_of(fit)))
    if unknown := [name for name in truth.keys() if name not in known]:  # noqa: SIM118
        raise ValueError(f"`truth` has {unknown}, but the fits' variables are {known}.")
    one_draw = posterior.isel(chain=0, draw=0, drop=True)
    names = [name for name in posterior.data_vars if name in truth]
    return xr.Dataset({x: labelled_like(one_draw[x], truth[x], f"truth[{x!r}]") for x in names})
