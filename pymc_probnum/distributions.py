"""RandomSolution and InflatedNormal. They know forward models, but not their kinds."""

from dataclasses import dataclass
from types import MethodType
from typing import Any

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import xarray as xr
from pymc.distributions.dist_math import check_parameters
from pymc.distributions.distribution import SymbolicRandomVariable, _support_point
from pymc.distributions.shape_utils import _change_dist_size, convert_dims
from pymc.logprob.abstract import _logprob
from pymc.printing import str_for_dist
from pytensor.graph import Apply, Constant, Variable, ancestors, vectorize_graph
from pytensor.graph.fg import FrozenFunctionGraph
from pytensor.tensor import TensorVariable

from pymc_probnum.forward import Observe, Randomisable, marked, parameters_of
from pymc_probnum.inputs import as_tensor, current_shape, current_value, model_in_context
from pymc_probnum.noise import LocalErrorNoise, Noise

DEFAULT_NOISE = LocalErrorNoise()


def _require_kinds(forward: Any, noise: Any) -> None:
    if not isinstance(forward, Randomisable):
        raise TypeError(
            f"`forward` is a {type(forward).__name__}, but a forward model is needed. "
            "Pass the ODE or Diffusion itself, not the result of its solve()."
        )
    if not isinstance(noise, Noise):
        raise TypeError(f"`noise` is {noise!r}; pass a randomisation, such as LocalErrorNoise().")


def _as_size(size: Any) -> tuple[Any, ...]:
    if size is None:
        return ()
    return tuple(size) if getattr(size, "ndim", np.iterable(size)) else (size,)


def _ensemble(forward: Randomisable, noise: Noise, normals: TensorVariable) -> TensorVariable:
    """One perturbed solution for each leading index of `normals`."""
    member = pt.tensor(dtype="float64", shape=forward.noise_shape(noise))
    return vectorize_graph(forward.perturbed(noise, member), {member: normals.astype("float64")})


def seeded_ensemble(forward: Randomisable, noise: Noise, size: int, seed: Any) -> TensorVariable:
    """`size` perturbed solutions, with their noise fixed by `seed`."""
    _require_kinds(forward, noise)
    normals = np.random.default_rng(seed).standard_normal((size, *forward.noise_shape(noise)))
    return _ensemble(forward, noise, pt.constant(normals))


class RandomSolution:
    """The randomised solution of a forward model, for use in any likelihood.

    The solver's noise joins the model as standard normal variables, `{name}_noise`, which NUTS
    samples with the rest. The solution is stored as `name`.

    Args:
        name: The solution's name in the model.
        forward: An `ODE` with a fixed-step method, or another forward model.
        noise: The randomisation.
        seed: If given, the noise is fixed at one draw instead of being sampled. The result is
            the *sample* posterior, which is as overconfident as the deterministic one.
        dims: Names for the solution's dimensions.
    """

    def __new__(
        cls,
        name: str,
        forward: Randomisable,
        *,
        noise: Noise = DEFAULT_NOISE,
        seed: int | None = None,
        dims: Any = None,
    ) -> TensorVariable:
        _require_kinds(forward, noise)
        shape = forward.noise_shape(noise)
        if seed is None:
            normals = pm.Normal(f"{name}_noise", shape=shape)
        else:
            normals = np.random.default_rng(seed).standard_normal(shape)
        solution = forward.perturbed(noise, as_tensor(normals, "noise"))
        return pm.Deterministic(
            name, marked(forward, solution, normals if seed is None else None), dims=dims
        )

    @classmethod
    def dist(
        cls, forward: Randomisable, *, noise: Noise = DEFAULT_NOISE, size: Any = None
    ) -> TensorVariable:
        """A random solution outside any model. With `size`, one draw is a whole ensemble."""
        _require_kinds(forward, noise)
        normals = pm.Normal.dist(size=(*_as_size(size), *forward.noise_shape(noise)))
        return _ensemble(forward, noise, normals)


@dataclass(frozen=True, eq=False)
class Observation:
    """Gaussian measurements of a randomised forward model."""

    forward: Randomisable
    noise: Noise
    sigma: TensorVariable
    observe: Observe | None

    def mean(self) -> TensorVariable:
        """The data's mean if the solver made no error."""
        return self.forward.measured(self.forward.solution(), self.observe)

    def logp(self, data: TensorVariable) -> TensorVariable:
        sigma = pt.broadcast_to(self.sigma, data.shape)
        terms = self.forward.fitted_to(data).marginal_logp(self.noise, data, sigma, self.observe)
        return check_parameters(terms, pt.isnan(data) | (sigma > 0), msg="sigma > 0")

    def draw(self, rng: Variable, size: tuple[Any, ...]) -> tuple[Variable, TensorVariable]:
        shape = (*size, *self.forward.noise_shape(self.noise))
        rng, normals = pt.random.normal(size=shape, rng=rng, return_next_rng=True)
        paths = _ensemble(self.forward, self.noise, normals)
        path = pt.tensor(dtype="float64", shape=paths.type.shape[len(size) :])
        means = vectorize_graph(self.forward.measured(path, self.observe), {path: paths})
        rng, errors = pt.random.normal(size=means.shape, rng=rng, return_next_rng=True)
        return rng, means + self.sigma * errors


class InflatedNormalRV(SymbolicRandomVariable):
    """The random variable of an `Observation`. Its inputs are a generator and the parameters."""

    name = "inflated_normal"
    ndim_supp = 0  # the log-density has a term for each entry
    default_output = 1
    _print_name = ("InflatedNormal", r"\operatorname{InflatedNormal}")

    observation: Observation
    parameters: tuple[Variable, ...]  # as `observation` knows them; the node's last inputs
    log_terms: FrozenFunctionGraph  # of the value and the parameters
    mean: FrozenFunctionGraph  # of the parameters

    def __eq__(self, other: object) -> bool:
        return self is other or (
            isinstance(other, InflatedNormalRV)
            and self.log_terms == other.log_terms
            and super().__eq__(other)
        )

    def __hash__(self) -> int:
        return hash(self.log_terms)

    def update(self, node: Apply) -> dict[Variable, Variable]:
        return {node.inputs[0]: node.outputs[0]}


def _model_variables(forward: Randomisable, outputs: list[TensorVariable]) -> list[Variable]:
    """The variables through which the rest of the model enters `outputs`."""
    # `sigma` or the noise may read a Deterministic that is younger than the forward model.
    model = model_in_context()
    named = () if model is None else model.named_vars.values()
    boundary = {*parameters_of(forward, outputs), *named}
    reached = ancestors(outputs, blockers=boundary)
    return [var for var in reached if var in boundary and not isinstance(var, Constant)]


def _random_variable(observation: Observation, size: tuple[int, ...]) -> TensorVariable:
    mean = observation.mean()
    value = pt.tensor(dtype="float64", shape=mean.type.shape)
    log_terms = observation.logp(value)
    parameters = [
        var for var in _model_variables(observation.forward, [mean, log_terms]) if var is not value
    ]
    rng = pytensor.shared(np.random.default_rng())
    next_rng, draw = observation.draw(rng, size)
    op = InflatedNormalRV([rng, *parameters], [next_rng, draw.astype(pytensor.config.floatX)])
    op.observation, op.parameters = observation, tuple(parameters)
    op.log_terms = FrozenFunctionGraph.from_io([value, *parameters], [log_terms])
    op.mean = FrozenFunctionGraph.from_io(parameters, [mean])
    return op(rng, *parameters)


@_logprob.register(InflatedNormalRV)
def _logp(
    op: InflatedNormalRV, values: list[TensorVariable], rng: Variable, *parameters: Any, **_: Any
) -> TensorVariable:
    value, single = values[0].astype("float64"), op.log_terms.inputs[0].type()
    (terms,) = op.log_terms.bind([single, *parameters])
    return vectorize_graph(terms, {single: value}).astype(pytensor.config.floatX)


@_support_point.register(InflatedNormalRV)
def _centre(
    op: InflatedNormalRV, rv: TensorVariable, rng: Variable, *parameters: Any
) -> TensorVariable:
    return pt.full_like(rv, op.mean.bind(parameters)[0])


@_change_dist_size.register(InflatedNormalRV)
def _resize(op: InflatedNormalRV, rv: TensorVariable, size: Any, expand: bool) -> TensorVariable:
    batch = rv.type.shape[: rv.ndim - op.mean.outputs[0].ndim] if expand else ()
    return _random_variable(op.observation, (*_as_size(size), *batch))


class InflatedNormal:
    """Gaussian observations of a forward model, with the solver's error integrated out.

    A PyMC distribution. It adds no free variables, and its log-density has one term for each
    entry of the data: the density of that entry given those before it.

    Args:
        name: The variable's name in the model.
        forward: An `ODE` with a fixed-step method, or another forward model.
        sigma: The measurements' standard deviation: one number, one for each measured quantity,
            one for each time, or one for each entry. May be a random variable.
        noise: The randomisation.
        observe: Maps a state to what is measured, such as `lambda z: z[0]` or `pt.log`.
        observed: The data. NaN, None and masked entries are left out of the likelihood.
        dims: Names for the data's dimensions.
        shape: As for any distribution, but never needed: the shape follows the forward model's.
        initval: Where sampling starts, if the variable is not observed.
    """

    def __new__(
        cls,
        name: str,
        forward: Randomisable,
        *,
        sigma: Any,
        noise: Noise = DEFAULT_NOISE,
        observe: Observe | None = None,
        observed: Any = None,
        dims: Any = None,
        shape: Any = None,
        initval: Any = None,
    ) -> TensorVariable:
        _require_kinds(forward, noise)
        model, dims = pm.modelcontext(None), convert_dims(dims)
        if observed is not None:
            if isinstance(observed, xr.DataArray) and set(observed.dims) == set(dims or ()):
                observed = observed.transpose(*dims)
            mean = forward.measured(forward.solution(), observe)
            observed = _as_data(observed, mean)
            today = current_value(observed)
            forward = forward.fitted_to(as_tensor(today, "observed"))
        rv = cls.dist(forward, sigma=sigma, noise=noise, observe=observe, shape=shape)
        rv = model.register_rv(rv, name, observed=observed, dims=dims, initval=initval)
        rv.str_repr = MethodType(str_for_dist, rv)
        return rv

    @classmethod
    def dist(
        cls,
        forward: Randomisable,
        *,
        sigma: Any,
        noise: Noise = DEFAULT_NOISE,
        observe: Observe | None = None,
        size: Any = None,
        shape: Any = None,
    ) -> TensorVariable:
        """The distribution outside any model, for `pm.draw` and `pm.logp`."""
        _require_kinds(forward, noise)
        mean = forward.measured(forward.solution(), observe)
        size = _as_size(size) or _as_size(shape)[: -mean.ndim or None]
        return _random_variable(Observation(forward, noise, _as_sigma(sigma, mean), observe), size)


def _as_data(observed: Any, mean: TensorVariable) -> TensorVariable:
    """The data, shaped like their mean up to axes of length 1."""
    data = observed if isinstance(observed, TensorVariable) else as_tensor(observed, "observed")
    given, needed = current_shape(data), current_shape(mean)
    if given is not None and needed is not None and given != needed:
        same_entries = [n for n in given if n != 1] == [n for n in needed if n != 1]
        if not (same_entries and isinstance(data, Constant)):
            raise ValueError(
                f"`observed` has shape {given}, but the model measures {needed}. Give one row for "
                "each time or point, or say what is measured, as in observe=lambda z: z[0]."
            )
        data = pt.constant(data.data.reshape(needed))
    if isinstance(data, Constant) and np.isinf(data.data).any():
        raise ValueError("`observed` holds an infinite value; mark missing entries with NaN.")
    return data


def _as_sigma(sigma: Any, mean: TensorVariable) -> TensorVariable:
    """`sigma` as a tensor that broadcasts against the data."""
    sigma = as_tensor(sigma, "sigma")
    if isinstance(sigma, Constant) and (sigma.data <= 0).any():
        raise ValueError(f"`sigma` must be positive, but its smallest entry is {sigma.data.min()}.")
    if sigma.ndim == 0 or (given := current_shape(sigma)) is None:
        return sigma
    if (needed := current_shape(mean)) is None:
        return sigma
    if len(given) <= len(needed):
        if all(n in (1, m) for n, m in zip(given[::-1], needed[::-1], strict=False)):
            return pt.specify_broadcastable(sigma, *(i for i, n in enumerate(given) if n == 1))
        if given == needed[:1]:
            return pt.shape_padright(sigma, len(needed) - 1)
    raise ValueError(
        f"`sigma` has shape {given}, but the data have {needed}. Pass one number, or an array of "
        f"shape {needed[1:]}, {needed[:1]} or {needed}."
    )
