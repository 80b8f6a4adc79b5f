"""Reads an inverse problem off a PyMC model. Imported only when one is asked for."""

import pickle
import threading
from collections.abc import Callable
from functools import cached_property, lru_cache, partial
from typing import Any

import cloudpickle
import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph import ancestors, graph_replace
from pytensor.graph.traversal import walk
from pytensor.tensor.random.type import RandomType
from pytensor.tensor.shape import Shape, Shape_i
from scipy import linalg, stats

# By the name of PyMC's Op, from that Op's parameters.
PRIORS: dict[str, Callable[..., Any]] = {
    "beta": stats.beta,
    "cauchy": stats.cauchy,
    "exponential": lambda scale: stats.expon(scale=scale),
    "gamma": lambda shape, scale: stats.gamma(shape, scale=scale),
    "gumbel": stats.gumbel_r,
    "halfcauchy": lambda scale: stats.halfcauchy(scale=scale),
    "halfnormal": stats.halfnorm,
    "invgamma": lambda shape, scale: stats.invgamma(shape, scale=scale),
    "laplace": stats.laplace,
    "logistic": stats.logistic,
    "lognormal": lambda mu, sigma: stats.lognorm(sigma, scale=np.exp(mu)),
    "normal": stats.norm,
    "pareto": lambda shape, scale: stats.pareto(shape, scale=scale),
    "t": stats.t,
    "triangular": lambda a, mode, b: stats.triang((mode - a) / (b - a), a, b - a),
    "truncated_normal": lambda m, s, a, b: stats.truncnorm((a - m) / s, (b - m) / s, m, s),
    "uniform": lambda low, high: stats.uniform(low, high - low),
    "weibull": lambda shape, scale: stats.weibull_min(shape, scale=scale),
}

# A compiled function keeps its inputs and outputs in itself, so threads must take turns.
_LOCK = threading.Lock()


class Compiled:
    """Graphs of one parameter vector, as functions of many. One solve serves them all."""

    def __init__(self, function: Any) -> None:
        self.function = function
        self._last: tuple[bytes, list[list[np.ndarray]]] = b"", []

    def __call__(self, which: int, points: np.ndarray) -> np.ndarray:
        points = np.ascontiguousarray(points, float)
        with _LOCK:
            if self._last[0] != points.tobytes():
                rows = [[np.array(output) for output in self.function(x)] for x in points]
                self._last = points.tobytes(), rows
            return np.array([row[which] for row in self._last[1]])

    @cached_property
    def _pickled(self) -> bytes:
        return cloudpickle.dumps(self.function)

    def __reduce__(self) -> tuple[Any, ...]:
        return _restored, (self._pickled,)


@lru_cache(maxsize=4)
def _restored(pickled: bytes) -> Compiled:
    """A worker links the function once, not for every task."""
    return Compiled(pickle.loads(pickled))


def translate(model: pm.Model | None, qoi: Any) -> tuple[list[str], dict[str, Any]]:
    """The parameters' names, and the arguments of `InverseProblem`."""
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
    means, data, noises = zip(*(_observation(model, rv) for rv in model.observed_RVs), strict=True)
    outputs = [_joined(means)] + ([] if qoi is None else [_quantity(model, qoi)])

    # Imputed data are free variables too. Nothing depends on them, so they integrate to 1.
    needed = set(ancestors(outputs, blockers=model.observed_RVs))
    free = [rv for rv in model.free_RVs if rv in needed or not _random_parents(model, rv)]
    if not free:
        raise ValueError("The model has no free variable to integrate over.")
    x = pt.vector("parameters", dtype="float64")
    names: list[str] = []
    priors: list[Any] = []
    replacements = {rv: pt.as_tensor(_data(model, rv)) for rv in model.observed_RVs}
    for rv in free:
        shape, own = _priors(model, rv)
        piece = x[len(priors) : len(priors) + len(own)].reshape(shape).astype(rv.dtype)
        replacements[rv] = piece
        names += [rv.name + (str(list(at)) if shape else "") for at in np.ndindex(shape)]
        priors += own
    outputs = graph_replace([output.copy() for output in outputs], replacements, strict=False)
    compiled = Compiled(pytensor.function([x], _frozen(outputs), on_unused_input="ignore"))

    arguments = {"forward": partial(compiled, 0), "priors": priors}
    arguments["qoi"] = None if qoi is None else partial(compiled, 1)
    arguments["data"] = data[0] if len(data) == 1 else np.concatenate([d.ravel() for d in data])
    if all(noise.ndim == 1 for noise in noises):
        return names, arguments | {"sigma": np.concatenate(noises)}
    blocks = [np.diag(noise**2) if noise.ndim == 1 else noise for noise in noises]
    return names, arguments | {"cov": linalg.block_diag(*blocks)}


def _observation(model: pm.Model, rv: Any) -> tuple[Any, np.ndarray, np.ndarray]:
    """An observed variable's mean and data, and its standard deviations or covariance."""
    family = _family(rv)
    if family not in ("normal", "multivariate_normal"):
        raise ValueError(
            f"The observed variable {rv.name!r} is {family}, but quadrature needs pm.Normal or "
            "pm.MvNormal with fixed noise, such as pm.Normal(name, forward.solve(), sigma, "
            "observed=data). For other likelihoods use pm.sample."
        )
    mean, noise = rv.owner.op.dist_params(rv.owner)
    if parents := _random_among(model, [noise]):
        raise ValueError(
            f"The noise of {rv.name!r} depends on {parents}, but quadrature needs it to be known. "
            "Fix it with pm.do, or use pm.sample."
        )
    data, noise = _data(model, rv), _value(noise)
    if family == "normal":
        noise = np.broadcast_to(noise, data.shape).ravel()
    else:
        size = data.shape[-1]
        noise = linalg.block_diag(
            *np.broadcast_to(noise, (*data.shape, size)).reshape(-1, size, size)
        )
    return pt.broadcast_to(mean, data.shape), data, noise


def _priors(model: pm.Model, rv: Any) -> tuple[tuple[int, ...], list[Any]]:
    family = _family(rv)
    if family not in PRIORS:
        raise ValueError(
            f"The prior of {rv.name!r} is {family}, but quadrature needs independent continuous "
            f"priors, one of: {', '.join(PRIORS)}. Write it as a function of those; a "
            "multivariate normal is mu + chol @ z for standard normal z."
        )
    if parents := _random_parents(model, rv):
        raise ValueError(
            f"The prior of {rv.name!r} depends on {parents}, but quadrature needs independent "
            "priors. Write it non-centred: mu + sigma * z for a standard normal z."
        )
    shape = tuple(int(n) for n in _value(rv.shape))
    columns = [np.broadcast_to(_value(p), shape).ravel() for p in rv.owner.op.dist_params(rv.owner)]
    frozen = lru_cache(maxsize=None)(PRIORS[family])
    return shape, [frozen(*row) for row in zip(*columns, strict=True)]


def _quantity(model: pm.Model, qoi: Any) -> Any:
    parts = []
    for part in qoi if isinstance(qoi, list | tuple) else [qoi]:
        if isinstance(part, str) and part not in model.named_vars:
            raise ValueError(f"qoi names {part!r}, but the model has {list(model.named_vars)}.")
        if not isinstance(part, str | pt.TensorVariable):
            raise TypeError(
                "qoi must be a variable of the model, its name, an expression or a list of these; "
                f"got a {type(part).__name__}."
            )
        parts.append(model[part] if isinstance(part, str) else part)
    return _joined(parts)


def _joined(parts: Any) -> Any:
    return parts[0] if len(parts) == 1 else pt.concatenate([part.ravel() for part in parts])


def _frozen(outputs: list[Any]) -> list[Any]:
    """With its own copy of the data, so that `pm.set_data` cannot make remembered solves stale."""
    shared = [var for var in ancestors(outputs) if isinstance(var, SharedVariable)]
    if any(isinstance(var.type, RandomType) for var in shared):
        raise ValueError(
            "The forward map or qoi draws random numbers that are not variables of this model. "
            "Quadrature needs a deterministic function of the free variables."
        )
    copies = {var: pytensor.shared(var.get_value(), shape=var.type.shape) for var in shared}
    return graph_replace(outputs, copies) if copies else outputs


def _family(rv: Any) -> str:
    return getattr(rv.owner.op, "name", None) or type(rv.owner.op).__name__


def _random_parents(model: pm.Model, rv: Any) -> list[str]:
    op = rv.owner.op
    return _random_among(model, op.dist_params(rv.owner) if hasattr(op, "dist_params") else [])


def _random_among(model: pm.Model, graphs: Any) -> list[str]:
    def parents(var: Any) -> Any:
        is_shape = var.owner is not None and isinstance(var.owner.op, Shape | Shape_i)
        return None if var.owner is None or is_shape or var in model.basic_RVs else var.owner.inputs

    return [var.name for var in walk(graphs, parents) if var in model.basic_RVs]


def _data(model: pm.Model, rv: Any) -> np.ndarray:
    return np.array(_value(model.rvs_to_values[rv]), float)


def _value(graph: Any) -> np.ndarray:
    return np.asarray(graph.eval(mode="FAST_COMPILE"), float)
