"""Data sets, simulated from a model whose forward models are swapped for accurate ones."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pymc as pm
from pytensor.graph import Variable

from pymc_probnum.forward import unlabelled
from pymc_probnum.inputs import current_value
from pymc_probnum.model_graph.coordinates import Coordinates
from pymc_probnum.model_graph.evaluate import sampler
from pymc_probnum.model_graph.labels import labelled_like, template
from pymc_probnum.model_graph.rewrite import free_parents, substituted
from pymc_probnum.model_graph.swap import Swap, swapped

# PyMC's draws ignore a transform's constraint, such as an order. Those that break it are redrawn.
_MAX_REDRAWS = 1000

_FAILED = (
    "The accurate solver failed at the truth. Fix the parameters with `truth`, or narrow the "
    "prior; ODE.diagnose says why a solve fails."
)


@np.errstate(all="ignore")
def simulated_datasets(
    coordinates: Coordinates,
    reference: Swap,
    truth: Mapping[Variable, Any],
    n_datasets: int,
    rng: np.random.Generator,
) -> tuple[list[np.ndarray], list[list[np.ndarray]]]:
    """The true vector and the data of each data set. They have the gaps of the model's own data."""
    model = coordinates.model
    draw = _compile_draw(coordinates, reference, truth, rng)
    own = [
        np.asarray(current_value(unlabelled(model.rvs_to_values[x]))) for x in model.observed_RVs
    ]
    starts, datasets = [], []
    for _ in range(n_datasets):
        start, data = _draw_within_support(coordinates, draw)
        if not all(np.isfinite(x).all() for x in data):
            raise ValueError(_FAILED)
        starts.append(start)
        pairs = zip(data, own, strict=True)
        datasets.append([np.where(np.isnan(old), old, new).astype(old.dtype) for new, old in pairs])
    return starts, datasets


def _compile_draw(
    coordinates: Coordinates,
    reference: Swap,
    truth: Mapping[Variable, Any],
    rng: np.random.Generator,
) -> Callable[[], list[np.ndarray]]:
    """A function that draws the vector, and each observed variable given that."""
    model = coordinates.model
    accurate = dict(zip(model.basic_RVs, swapped(model.basic_RVs, reference), strict=True))
    outputs = substituted([coordinates.of_variables(), *model.observed_RVs], accurate)
    constants = {rv: _constant(model, rv, value) for rv, value in truth.items()}
    _require_support(coordinates, constants)
    outputs = substituted(outputs, {accurate[rv]: x for rv, x in constants.items()})
    return sampler(outputs, rng)


def _constant(model: pm.Model, rv: Variable, value: Any) -> Variable:
    array = labelled_like(template(model, rv), value, f"truth[{rv.name!r}]").to_numpy()
    if not np.isfinite(array).all():
        raise ValueError(f"`truth` gives {rv.name} as {array}, but every entry needs a value.")
    return rv.type.filter_variable(array.astype(rv.dtype))


def _require_support(coordinates: Coordinates, constants: dict[Variable, Variable]) -> None:
    """A value is in the support if it survives the way to the unconstrained scale and back."""
    for rv, constant in constants.items():
        own = Coordinates(coordinates.model, [rv])
        (there_and_back,) = substituted(own.of_vector([rv]), {own.vector: own.of_variables()})
        (there_and_back,) = substituted([unlabelled(there_and_back)], constants)
        if free_parents(coordinates.model, [there_and_back]):
            continue  # the bounds are random
        vector = current_value(substituted([own.of_variables()], constants)[0])
        is_kept = np.allclose(np.asarray(current_value(there_and_back)), constant.data, atol=1e-6)
        if not (is_kept and np.isfinite(np.asarray(vector)).all()):
            raise ValueError(
                f"`truth` gives {rv.name} as {constant.data}, which is not inside its prior's "
                "support."
            )


def _draw_within_support(
    coordinates: Coordinates, draw: Callable[[], list[np.ndarray]]
) -> tuple[np.ndarray, list[np.ndarray]]:
    for _ in range(_MAX_REDRAWS):
        try:
            start, *data = draw()
        except NotImplementedError as error:
            raise ValueError(
                "A variable cannot be simulated, because it has an improper prior or only a "
                "log-density. Give a free one its value in `truth`, or a likelihood its `dist`."
            ) from error
        except ValueError as error:  # NumPy refuses to draw from NaN parameters
            raise ValueError(_FAILED) from error
        if np.isfinite(start).all():
            return start, data
    outside = [rv.name for rv, at in coordinates.slices.items() if not np.isfinite(start[at]).all()]
    raise ValueError(
        f"None of {_MAX_REDRAWS} draws of the prior put {outside} inside the support of its "
        "transform. Give it a value there, in `truth`."
    )
