"""A model's priors, forward map, noise and data."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph import Variable, ancestors
from pytensor.tensor.random.type import RandomType
from pytensor.xtensor.type import XTensorVariable
from scipy import linalg

from pymc_probnum.callers import warn
from pymc_probnum.estimators.unknown_noise import UnknownScale
from pymc_probnum.forward import unlabelled
from pymc_probnum.inputs import current_shape
from pymc_probnum.model_graph.coordinates import Coordinates
from pymc_probnum.model_graph.labels import variable_labels
from pymc_probnum.model_graph.minibatch import observes_minibatch
from pymc_probnum.model_graph.rewrite import free_parents, lowered, random_parents, substituted
from pymc_probnum.remainder.following import is_setting
from pymc_probnum.workers import PerThread

from .families import family, is_truncated, parameters, priors_of, value_of
from .noise_levels import NoiseLevels, at_point, of_rows, trial_points


class Translation(NamedTuple):
    arguments: dict[str, Any]  # of InverseProblem
    parameter_names: list[str]
    scales: list[UnknownScale]
    warn_if_stale: Callable[[], None]


class NormalData(NamedTuple):
    """An observed variable. `noise` is its standard deviation, or else `cov` its covariance."""

    mean: Variable
    data: np.ndarray
    noise: Variable
    cov: np.ndarray | None


class OneSolve:
    """A compiled function of one point, as a function of many. One solve serves all its outputs."""

    def __init__(self, function: Any) -> None:
        self.function = function
        self._last: tuple[bytes, list[list[np.ndarray]]] = b"", []

    def __call__(self, which: int, points: np.ndarray) -> np.ndarray:
        points = np.ascontiguousarray(points, float)
        if self._last[0] != points.tobytes():
            rows = [[np.array(output) for output in self.function(x)] for x in points]
            self._last = points.tobytes(), rows
        return np.array([row[which] for row in self._last[1]])


def translate(model: pm.Model | None, qoi: Any) -> Translation:
    model = _checked(model)
    observed = [_normal_data(model, rv) for rv in model.observed_RVs]
    mean, parts = _joined([each.mean for each in observed]), _quantities(model, qoi)
    outputs = [mean, _joined(parts)] if parts else [mean]
    _require_deterministic(model, [*outputs, *(each.noise for each in observed)])

    # Variables that nothing reads, such as imputed data, integrate to 1.
    in_noise = free_parents(model, [each.noise for each in observed])
    if both := [rv.name for rv in free_parents(model, [mean]) if rv in in_noise]:
        raise ValueError(
            f"Both the mean and the noise depend on {both}, but quadrature needs a noise level with"
            " parameters of its own. For proportional errors, fit the logarithm of the data."
        )
    variables = [rv for rv in free_parents(model, outputs) if rv not in in_noise]
    if not variables:
        raise ValueError(
            "The observations' mean depends on no free variable: nothing to integrate."
        )
    coordinates = Coordinates(model, variables, transformed=False)
    priors = [prior for rv in variables for prior in priors_of(model, rv)]

    read = [*outputs, *model.observed_RVs, *map(model.rvs_to_values.get, model.observed_RVs)]
    copies = {x: x.get_value() for x in ancestors(read) if is_setting(x)}
    if in_noise:
        sigma, scales, fixed = _unknown_noise(model, in_noise, observed, parts, coordinates, priors)
        outputs = substituted(outputs, fixed)
    else:
        sigma = np.concatenate([_spread(value_of(each.noise), each) for each in observed])
        scales = []
    outputs = _frozen(model, lowered(coordinates.of_vector(outputs)))
    compiled = pytensor.function([coordinates.vector], outputs, on_unused_input="ignore")
    function = PerThread(OneSolve(compiled))

    data = [each.data for each in observed]
    arguments = {
        "forward": partial(function, 0),
        "qoi": partial(function, 1) if parts else None,
        "priors": priors,
        "data": data[0] if len(data) == 1 else np.concatenate([each.ravel() for each in data]),
    }
    if all(each.cov is None for each in observed):
        arguments["sigma"] = sigma
    else:
        blocks = [np.eye(each.data.size) if each.cov is None else each.cov for each in observed]
        arguments["cov"] = linalg.block_diag(*blocks) * np.outer(sigma, sigma)
    return Translation(
        arguments, _labels(model, variables), scales, partial(_warn_if_stale, copies)
    )


def _warn_if_stale(copies: dict[SharedVariable, np.ndarray]) -> None:
    pairs = copies.items()
    if names := [x.name for x, then in pairs if not np.array_equal(x.get_value(), then, True)]:
        warn(
            f"pm.set_data has changed {names} since from_model read them, and this problem keeps "
            "the old values. For the new ones, call from_model again."
        )


def _checked(model: pm.Model | None) -> pm.Model:
    model = pm.modelcontext(model)
    if not isinstance(model, pm.Model):
        raise TypeError(f"model must be a pm.Model, got a {type(model).__name__}.")
    if model.potentials:
        raise ValueError(
            f"The model has the potential {model.potentials[0].name!r}. Quadrature needs"
            " independent priors and Gaussian observations only: remove it, or use pm.sample."
        )
    if not model.observed_RVs:
        raise ValueError("The model has no observed variable. Add pm.Normal(..., observed=data).")
    if observes_minibatch(model):
        raise ValueError(
            "The model reads pm.Minibatch, but quadrature needs the likelihood of all the data. "
            "Build it with the whole arrays."
        )
    return model


def _normal_data(model: pm.Model, rv: Variable) -> NormalData:
    is_joint = family(rv) == "multivariate_normal" and not isinstance(rv, XTensorVariable)
    if is_truncated(rv) or not (is_joint or family(rv) == "normal"):
        raise ValueError(
            f"The observed variable {rv.name!r} is {family(rv)}, but quadrature needs pm.Normal, "
            "pm.MvNormal or pymc.dims.Normal, such as pm.Normal(name, forward.solve(), sigma, "
            "observed=data). For other likelihoods use pm.sample."
        )
    (mean, noise), data = parameters(rv), value_of(model.rvs_to_values[rv])
    mean = pt.broadcast_to(mean, data.shape)
    if not is_joint:
        return NormalData(mean, data, noise, None)
    if parents := random_parents(model, [noise]):
        raise ValueError(
            f"The covariance of {rv.name!r} depends on {[x.name for x in parents]}, but quadrature "
            "needs it to be known. Fix it with pm.do, or use pm.sample."
        )
    size = data.shape[-1]
    blocks = np.broadcast_to(value_of(noise), (*data.shape, size)).reshape(-1, size, size)
    return NormalData(mean, data, pt.constant(1.0), linalg.block_diag(*blocks))


def _unknown_noise(
    model: pm.Model,
    variables: list[Variable],
    observed: list[NormalData],
    parts: list[Variable],
    others: Coordinates,
    other_priors: list[Any],
) -> tuple[np.ndarray, list[UnknownScale], dict[Variable, Variable]]:
    """Each datum's fixed factor, the unknown ones, and the values that their terms start from."""
    coordinates = Coordinates(model, variables, transformed=False)
    sources, start = [], 0
    for each in observed:
        places = np.arange(np.prod(shape := current_shape(each.noise) or (), dtype=int))
        sources.append(_spread(start + places.reshape(shape), each))
        start += len(places)
    (noises,) = _frozen(model, [pt.concatenate([each.noise.ravel() for each in observed])])
    levels = NoiseLevels(
        [prior for rv in variables for prior in priors_of(model, rv)],
        _labels(model, variables),
        of_rows(model, coordinates, noises),
        np.concatenate(sources),
    )
    quantities = []
    if any(reads := [set(variables) & set(free_parents(model, [part])) for part in parts]):
        # The other parts may hold the forward solve, which must not be repeated for each level.
        own = [
            part if read else pt.zeros(current_shape(part))
            for part, read in zip(parts, reads, strict=True)
        ]
        for point in trial_points(other_priors)[::2]:
            (quantity,) = _frozen(model, substituted([_joined(own)], at_point(others, point)))
            quantities.append(of_rows(model, coordinates, quantity))
    return *levels.scales(quantities), at_point(coordinates, levels.reference)


def _quantities(model: pm.Model, qoi: Any) -> list[Variable]:
    if qoi is None:
        return []
    parts = []
    for part in qoi if isinstance(qoi, list | tuple) else [qoi]:
        if isinstance(part, str) and part not in model.named_vars:
            raise ValueError(f"qoi names {part!r}, but the model has {list(model.named_vars)}.")
        if not isinstance(part, str | pt.TensorVariable | XTensorVariable):
            raise TypeError(
                "qoi must be a variable of the model, its name, an expression or a list of these; "
                f"got a {type(part).__name__}."
            )
        parts.append(unlabelled(model[part] if isinstance(part, str) else part))
    return parts


def _require_deterministic(model: pm.Model, graphs: list[Variable]) -> None:
    if any(isinstance(x.type, RandomType) for x in ancestors(graphs, blockers=model.basic_RVs)):
        raise ValueError(
            "The forward map, the noise or qoi draws random numbers that are not variables of this "
            "model. Quadrature needs a deterministic function of the free variables. For a model "
            "from pm.do, give qoi by name."
        )


def _labels(model: pm.Model, variables: list[Variable]) -> list[str]:
    return [label for rv in variables for label in variable_labels(model, rv)]


def _spread(values: np.ndarray, observed: NormalData) -> np.ndarray:
    return np.broadcast_to(values, observed.data.shape).ravel()


def _joined(parts: list[Variable]) -> Variable:
    return parts[0] if len(parts) == 1 else pt.concatenate([part.ravel() for part in parts])


def _frozen(model: pm.Model, outputs: list[Variable]) -> list[Variable]:
    """With their own data, so that `pm.set_data` cannot make remembered solves stale."""
    shared = [x for x in ancestors(outputs, model.basic_RVs) if isinstance(x, SharedVariable)]
    copies = {
        x: x.type.filter_variable(pytensor.shared(x.get_value(), shape=x.type.shape))
        for x in shared
    }
    return substituted(outputs, copies)
