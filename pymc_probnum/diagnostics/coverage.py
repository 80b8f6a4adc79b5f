"""Do a model's intervals hold the truth? Simulates data with an accurate solver, and refits."""

import functools
import threading
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import Any

import cloudpickle
import numpy as np
import nutpie
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import xarray as xr
from nutpie.compiled_pyfunc import from_pyfunc
from pytensor.compile.mode import Mode
from pytensor.graph import ancestors, graph_replace, vectorize_graph
from pytensor.tensor import TensorVariable
from rich.progress import track
from scipy import stats

from pymc_probnum.inference.laplace import Flattening, laplace
from pymc_probnum.inference.lbfgs import Density, with_data
from pymc_probnum.inputs import as_array, current_shape, current_value
from pymc_probnum.model_graph.swap import Swap, forward_models, swapped

MAX_PARAMETERS = 2000
_CHUNK = 10  # data sets in one task
_LAPLACE_DRAWS = 2048
_NUMPY = Mode("py", None)  # for graphs that run too seldom to repay compiling


@dataclass(frozen=True, repr=False)
class CoverageStudy:
    """The result of `coverage_study`.

    Attributes:
        fits: By `dataset` and `parameter`: the `truth`; the posterior's `mean`, `sd`, `lower` and
            `upper`; and `quantile`, its mass below the truth. By `dataset`: `level`, the mass of
            the smallest joint region that holds the truth; and whether the fit `converged`.
        prob: The intervals' probability.
    """

    fits: xr.Dataset
    prob: float

    @property
    def joint_coverage(self) -> float:
        """The share of joint regions that hold the truth. A fit that failed counts as a miss."""
        return float(((self.fits.level <= self.prob) & self.fits.converged).mean())

    @property
    def failures(self) -> int:
        return int((~self.fits.converged).sum())

    @property
    def table(self) -> pd.DataFrame:
        """Each parameter's coverage, mean width and bias, and root-mean-square sd and error."""
        fits = self.fits.where(self.fits.converged)
        error = fits["mean"] - fits.truth
        columns = {
            "coverage": ((fits.lower <= fits.truth) & (fits.truth <= fits.upper)).mean("dataset"),
            "width": (fits.upper - fits.lower).mean("dataset"),
            "sd": np.sqrt((fits.sd**2).mean("dataset")),
            "error": np.sqrt((error**2).mean("dataset")),
            "bias": error.mean("dataset"),
        }
        return xr.Dataset(columns).to_dataframe()

    def _headline(self) -> str:
        n = self.fits.sizes["dataset"]
        spread = stats.binomtest(round(self.joint_coverage * n), n).proportion_ci()
        failed = f" {self.failures} fits failed, and count as misses." if self.failures else ""
        return (
            f"The {100 * self.prob:g}% joint region held the truth in {self.joint_coverage:.1%} of "
            f"{n} data sets (95% confidence: {spread.low:.1%} to {spread.high:.1%}).{failed}"
        )

    def __repr__(self) -> str:
        return f"{self._headline()}\n{self.table.to_string(float_format='{:.3g}'.format)}"

    def _repr_html_(self) -> str:
        return f"<p>{self._headline()}</p>{self.table.to_html(float_format='{:.3g}'.format)}"


def coverage_study(
    model: pm.Model | None = None,
    truth: Mapping[str, Any] | None = None,
    *,
    n_datasets: int = 200,
    prob: float = 0.95,
    var_names: Sequence[str] | None = None,
    draws: int | None = None,
    reference: Swap | None = None,
    executor: Executor | None = None,
    progressbar: bool = True,
    random_seed: Any = None,
    mode: Any = None,
) -> CoverageStudy:
    """Simulate data with an accurate solver, refit the model to each set, and count the misses.

    The model is compiled once. Its own data give only the shapes and the missing entries. Each
    fit starts at the truth, so this judges the posterior there, not the search for it.

    Args:
        model: By default the model in context.
        truth: Values of free variables, by name. The others are drawn from the prior each time.
        n_datasets: How many data sets to simulate and fit.
        prob: The probability of the intervals, which are equal-tailed, and of the joint region,
            an ellipsoid on the unconstrained scale.
        var_names: The free variables to judge; by default all but the solver's noise.
        draws: If given, each fit is one chain of NUTS with this many draws, instead of Laplace's
            approximation.
        reference: From a forward model to the one that simulates; by default it is refined twice.
        executor: Any `concurrent.futures` executor, or Dask's `client.get_executor()`.
        progressbar: Whether to show progress.
        random_seed: Fixes the result, whatever the executor.
        mode: PyTensor's mode for the log-density.
    """
    model = pm.modelcontext(model)
    _require_settings(model, n_datasets, prob, draws)
    flat, rng = Flattening(model, "coverage_study"), np.random.default_rng(random_seed)
    if len(flat.centre) > MAX_PARAMETERS:
        raise ValueError(
            f"The model has {len(flat.centre)} free numbers, but each fit forms their covariance "
            f"and the limit is {MAX_PARAMETERS}. Study a model with fewer subjects."
        )
    simulated = swapped(
        model.observed_RVs, reference or (lambda forward: forward.refined().refined())
    )
    used = {var.name for var in ancestors(simulated)}
    noise = [rv for rv in model.free_RVs if rv.name not in used and rv.name.endswith("_noise")]
    judged = [rv for rv in model.free_RVs if rv not in noise]
    if var_names is not None:
        judged = _free(model, [var_names] if isinstance(var_names, str) else var_names, "var_names")
    truth = dict.fromkeys((rv.name for rv in noise), 0) | dict(truth or {})
    starts, datasets = _simulate(flat, simulated, truth, n_datasets, rng)

    data = [model.rvs_to_values[rv].type() for rv in model.observed_RVs]
    entries = np.arange(len(flat.centre))
    fitter = _Fitter(
        density=flat.compile(_logp_given(model, data), data, mode),
        natural=_compile_natural(flat, judged),
        judged=np.concatenate([entries[flat.slices[rv.name]] for rv in judged]),
        prob=prob,
        draws=draws,
    )
    tasks = list(zip(starts, datasets, rng.integers(2**31, size=n_datasets), strict=True))
    rows = [
        *track(_fit_all(fitter, tasks, executor), "Refitting", len(tasks), disable=not progressbar)
    ]
    columns = {name: np.array([row[name] for row in rows]) for name in rows[0]}
    fits = {name: (("dataset", "parameter")[: x.ndim], x) for name, x in columns.items()}
    labels = [label for rv in judged for label in _labels(rv)]
    return CoverageStudy(xr.Dataset(fits, coords={"parameter": labels}), prob)


def _require_settings(model: pm.Model, n_datasets: int, prob: float, draws: int | None) -> None:
    if not model.observed_RVs or not forward_models(model):
        raise ValueError(
            "coverage_study simulates the model's observed variables from its forward models, so "
            "it needs one of each. A likelihood written as a Potential cannot be simulated."
        )
    if not 0 < prob < 1:
        raise ValueError(f"`prob` is {prob}, but must lie between 0 and 1, such as 0.95.")
    if n_datasets < 1:
        raise ValueError(f"`n_datasets` is {n_datasets}, but must be at least 1.")
    if draws is not None and draws < 100:
        raise ValueError(f"`draws` is {draws}, but an interval needs at least 100.")


def _free(model: pm.Model, names: Any, argument: str) -> list[TensorVariable]:
    free = {rv.name: rv for rv in model.free_RVs}
    if unknown := [name for name in names if name not in free]:
        raise ValueError(f"`{argument}` names {unknown}, but the free variables are {list(free)}.")
    return [free[name] for name in names]


def _labels(rv: TensorVariable) -> list[str]:
    shape = current_shape(rv) or ()
    return [rv.name + (str(list(index)) if index else "") for index in np.ndindex(shape)]


def _simulate(
    flat: Flattening,
    simulated: list[TensorVariable],
    truth: Mapping[str, Any],
    n_datasets: int,
    rng: np.random.Generator,
) -> tuple[list[np.ndarray], list[list[np.ndarray]]]:
    """The true vector and the data of each data set."""
    model, fixed = flat.model, {}
    for rv in _free(model, truth, "truth"):
        value, shape = as_array(truth[rv.name], f"truth[{rv.name!r}]"), current_shape(rv)
        if value.shape not in ((), shape):
            raise ValueError(f"`truth` has shape {value.shape} for {rv.name}, which has {shape}.")
        fixed[rv.name] = pt.constant(np.broadcast_to(value, shape or ()).astype(rv.dtype))
    outputs = [flat.unconstrained(), *simulated]
    known = {var: fixed[var.name] for var in ancestors(outputs) if var.name in fixed}
    seed = int(rng.integers(2**31))
    draw = pm.compile([], graph_replace(outputs, known), random_seed=seed, mode=_NUMPY)
    given = [np.asarray(current_value(model.rvs_to_values[rv])) for rv in model.observed_RVs]
    starts, datasets = [], []
    for _ in range(n_datasets):
        with np.errstate(all="ignore"):
            start, *data = draw()
        if not np.isfinite(start).all():
            raise ValueError("`truth` holds a value that is not inside its prior's support.")
        if not all(np.isfinite(x).all() for x in data):
            raise ValueError(
                "The accurate solver failed at the truth. Fix the parameters with `truth`, or "
                "narrow the prior; ODE.diagnose says why a solve fails."
            )
        starts.append(start)
        pairs = zip(data, given, strict=True)
        datasets.append([np.where(np.isnan(old), old, new).astype(old.dtype) for new, old in pairs])
    return starts, datasets


def _logp_given(model: pm.Model, data: list[TensorVariable]) -> TensorVariable:
    """The model's log-density, with `data` as the values of its observed variables."""
    values = model.rvs_to_values | dict(zip(model.observed_RVs, data, strict=True))
    maps = {"rvs_to_values": values, "rvs_to_transforms": model.rvs_to_transforms}
    terms = pm.logprob.basic.transformed_conditional_logp(model.basic_RVs, **maps)
    terms += pm.logprob.utils.replace_rvs_by_values(model.potentials, **maps)
    return pt.sum([term.sum() for term in terms])


def _compile_natural(flat: Flattening, variables: list[TensorVariable]) -> Any:
    """From rows of unconstrained vectors, to rows of the variables' entries."""
    rows = pt.matrix(dtype="float64", shape=(None, len(flat.centre)))
    entries = pt.concatenate([var.ravel() for var in flat.natural(variables)])
    return pm.compile([rows], vectorize_graph(entries, {flat.vector: rows}), mode=_NUMPY)


type _Task = tuple[np.ndarray, list[np.ndarray], int]


@dataclass(frozen=True)
class _Fitter:
    """Fits one data set. `judged` indexes the entries of the vector that span the joint region."""

    density: Any
    natural: Any
    judged: np.ndarray
    prob: float
    draws: int | None

    @np.errstate(all="ignore")
    def __call__(self, task: _Task) -> dict[str, Any]:
        truth, data, seed = task
        density = with_data(self.density, *data)
        top, axes = laplace(density, truth)
        if self.draws is None or top.logp == -np.inf:
            draws, converged = top.x + _normal_points(len(truth)) @ axes.T, top.converged
            cov = axes[self.judged] @ axes[self.judged].T
            distance = _squared_distances((truth - top.x)[None, self.judged], cov)[0]
            level = stats.chi2.cdf(distance, len(self.judged))
        else:
            draws = top.x + _nuts(density, top.x, axes, self.draws, seed) @ axes.T
            offsets = (np.vstack([truth, draws]) - draws.mean(0))[:, self.judged]
            distances = _squared_distances(offsets, np.atleast_2d(np.cov(offsets[1:].T)))
            level, converged = np.mean(distances[1:] <= distances[0]), bool(np.ptp(draws, 0).all())
        values = self.natural(np.vstack([truth, draws]))
        true, values = values[0], np.sort(values[1:].T)
        tail = min(int(len(draws) * (1 - self.prob) / 2), len(draws) // 2 - 1)
        return {
            "truth": true,
            "mean": values.mean(1),
            "sd": values.std(1),
            "lower": values[:, tail],
            "upper": values[:, -1 - tail],
            "quantile": (values < true[:, None]).mean(1),
            "level": level,
            "converged": converged,
        }


def _squared_distances(offsets: np.ndarray, cov: np.ndarray) -> np.ndarray:
    sd = np.sqrt(np.diag(cov))
    inverse = np.linalg.pinv(np.nan_to_num(cov / np.outer(sd, sd), posinf=0), hermitian=True)
    return ((offsets / sd) @ inverse * (offsets / sd)).sum(1)


@functools.lru_cache(maxsize=1)
def _normal_points(dim: int) -> np.ndarray:
    half = stats.qmc.MultivariateNormalQMC(np.zeros(dim), rng=0).random(_LAPLACE_DRAWS // 2)
    return np.vstack([half, -half])


def _nuts(
    density: Density, mode: np.ndarray, axes: np.ndarray, draws: int, seed: int
) -> np.ndarray:
    """One chain, in coordinates where Laplace's approximation is standard normal."""

    @np.errstate(all="ignore")
    def whitened(position: np.ndarray) -> tuple[float, np.ndarray]:
        logp, gradient = density(mode + axes @ position)
        return logp, gradient @ axes

    compiled = from_pyfunc(
        len(mode),
        lambda: whitened,
        lambda *_: lambda position: {"x": position.copy()},
        [np.dtype(float)],
        [mode.shape],
        ["x"],
        make_initial_point_fn=lambda seed: np.random.default_rng(seed).normal(0, 0.1, len(mode)),
    )
    settings = {"chains": 1, "tune": 200, "save_warmup": False, "progress_bar": False}
    return nutpie.sample(compiled, draws=draws, seed=int(seed), **settings).posterior["x"].values[0]


def _fit_all(fitter: _Fitter, tasks: list[_Task], executor: Executor | None) -> Iterator[dict]:
    if executor is None:
        yield from map(fitter, tasks)
        return
    chunks = [tasks[i : i + _CHUNK] for i in range(0, len(tasks), _CHUNK)]
    for rows in executor.map(_fit_chunk, [cloudpickle.dumps(fitter)] * len(chunks), chunks):
        yield from rows


_worker, _compiling = threading.local(), threading.Lock()


def _fit_chunk(pickled: bytes, tasks: list[_Task]) -> list[dict]:
    # A compiled function has its own storage, so each thread needs a copy; it loads that once.
    if getattr(_worker, "pickled", None) != pickled:
        with _compiling:
            _worker.fitter, _worker.pickled = cloudpickle.loads(pickled), pickled
    return [_worker.fitter(task) for task in tasks]
