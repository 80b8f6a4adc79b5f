"""A fit's draws, re-evaluated with refined forward models and probed for failed solves."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr
from pytensor.graph import ancestors
from pytensor.tensor import TensorVariable

from pymc_probnum.forward import ForwardModel, solutions
from pymc_probnum.inputs import current_shape
from pymc_probnum.linalg.sparse_solve import Solve
from pymc_probnum.model_graph.evaluate import (
    BatchedDensity,
    Coordinates,
    Draws,
    batched,
    rows,
    unlabelled,
)
from pymc_probnum.model_graph.labels import columns, stacked
from pymc_probnum.model_graph.swap import Swap, forward_models, inflated_variables, with_inputs
from pymc_probnum.ode.ops import Integrate

from .moment_matching import moved, whitened
from .psis import ImportanceWeights, smoothed

MIN_DRAWS, MAX_DIMENSIONS = 50, 5000


@dataclass(frozen=True)
class Sample:
    """Weighted draws of the refined posterior, with the weights that the fit's own draws had."""

    points: np.ndarray
    draws: Draws
    weights: ImportanceWeights
    first: ImportanceWeights
    failure_share: float
    failure_reason: str | None

    @property
    def masses(self) -> np.ndarray:
        """Draws that were moved are a better guide than weights that a few of them dominate."""
        if self.weights.usable or self.weights is self.first:
            return self.weights.values
        return np.full(len(self.points), 1 / len(self.points))


class Fit:
    """A posterior's draws, with its model's density before and after refinement."""

    def __init__(self, model: pm.Model, posterior: xr.Dataset, refine: Swap | None) -> None:
        self.model, self.posterior = model, posterior
        self.refine = refine or (lambda forward: forward.refined())
        self.forwards = forward_models(model)
        _require_marked_solves(model)
        if not self.forwards or not model.observed_RVs + model.potentials:
            raise ValueError(
                "The model has no data that depend on a forward model, so there is no solver to "
                "check. Pass the model that uses solve(), InflatedNormal or RandomSolution."
            )
        self.density, self.refined = BatchedDensity(model), BatchedDensity(model, self.refine)
        self.draws = _draws_of(posterior, self.density.variables)
        self.n_draws = posterior.sizes["chain"] * posterior.sizes["draw"]
        self.has_noise = len(self.density.variables) > len(self.refined.variables)
        self.randomised = self.has_noise or bool(inflated_variables(model))
        self.space = Coordinates(model, self.refined.variables, self.draws)
        if (size := self.space.points.shape[1]) > MAX_DIMENSIONS:
            raise ValueError(
                f"The model has {size:,} parameters, but the limit is {MAX_DIMENSIONS:,}. "
                "Refit with a finer discretisation, and use compare_posteriors."
            )
        self.normals, self.centre, self.root = whitened(self.space.points)
        self._logp = np.full(self.n_draws, np.nan)
        names = {rv.name for rv in self.refined.variables}
        self.derived = [
            var
            for var in model.deterministics
            if var.name in posterior
            and not solutions([var])
            and set() < set(with_inputs(model, [var])[0]) <= names
        ]
        self._derive = batched(*with_inputs(model, self.derived))

    def choose(self, size: int, rng: np.random.Generator) -> np.ndarray:
        """Indices of draws, spread evenly from the posterior's centre to its edge."""
        outward = np.argsort(np.linalg.norm(self.normals, axis=1))
        return np.array([rng.choice(x) for x in np.array_split(outward, min(size, self.n_draws))])

    def logp(self, which: np.ndarray) -> np.ndarray:
        """The fit's log-density at the draws with these indices."""
        if len(fresh := which[np.isnan(self._logp[which])]):
            self._logp[fresh] = self.density(rows(self.draws, fresh))[0]
        if not np.isfinite(self._logp[which]).all():
            raise ValueError(
                "The model gives some of these draws no density, so they were not sampled from "
                "it. Pass the model that was sampled, with the data that it had then."
            )
        return self._logp[which]

    def reweighted(self, chosen: np.ndarray, rng: np.random.Generator) -> Sample:
        points, draws = self.space.points[chosen], rows(self.draws, chosen)
        logp, failed = self.refined(draws)
        reason = _why([*map(self.refine, self.forwards)], draws, failed)
        ratios = logp - self.logp(chosen)
        if self.has_noise:  # in the refined model, the noise keeps its prior
            ratios += self._noise_prior(draws)
        first = smoothed(ratios)
        stuck = (
            failed.mean() > 0.5 or not points.size or (self.has_noise and self.space.has_discrete)
        )
        if stuck or (first.efficiency > 0.7 and first.usable):
            return Sample(points, draws, first, first, failed.mean(), reason)

        # With sampled noise, the parameters' own density is unknown: a Gaussian stands in.
        normals = rng.standard_normal(self.normals.shape) if self.has_noise else self.normals
        jacobians = self.space.draws(self.space.points, np.arange(self.n_draws))[1]

        def source(which: np.ndarray) -> np.ndarray:
            if self.has_noise:
                return -(normals[which] ** 2).sum(axis=1) / 2
            return self.logp(which) + jacobians[which]

        def target(points: np.ndarray, which: np.ndarray) -> np.ndarray:
            draws, jacobian = self.space.draws(points, which)
            return self.refined(draws)[0] + jacobian

        centre, root = moved(target, normals, self.centre, self.root, source, rng)
        points = centre + normals[chosen] @ root
        weights = smoothed(target(points, chosen) - source(chosen))
        draws = self.space.draws(points, chosen)[0]
        return Sample(points, draws, weights, first, failed.mean(), reason)

    def _noise_prior(self, draws: Draws) -> np.ndarray:
        noise = [rv for rv in self.density.variables if rv not in self.refined.variables]
        terms = [pm.logp(rv, rv, warn_rvs=False).sum() for rv in noise]
        return np.sum(batched(*with_inputs(self.model, terms))(draws), axis=0)

    def _dataset(self, draws: Draws) -> xr.Dataset:
        """The parameters, and the deterministic variables that follow from them alone."""
        values = {rv.name: draws[rv.name] for rv in self.refined.variables}
        values |= zip((var.name for var in self.derived), self._derive(draws), strict=True)
        template = self.posterior[list(values)].transpose("chain", "draw", ...)
        coords = {
            name: x for name, x in template.coords.items() if not {"chain", "draw"} & {*x.dims}
        }
        coords |= {"chain": [0], "draw": np.arange(len(next(iter(values.values()))))}
        return xr.Dataset(
            {name: (template[name].dims, x[None]) for name, x in values.items()}, coords
        )

    def table(self, chosen: np.ndarray, sample: Sample) -> pd.DataFrame:
        before, after = (
            columns(self._dataset(x)) for x in (rows(self.draws, chosen), sample.draws)
        )
        whole = columns(self.posterior[[v.name for v in self.refined.variables + self.derived]])
        mean = sample.masses @ after
        sd = np.sqrt(sample.masses @ (after - mean) ** 2)
        # The chosen draws' own Monte Carlo error is known, and is taken out of both moments.
        ratio = before.std(ddof=0) / sd
        if sample.weights is sample.first:
            mean = whole.mean() + (mean - before.mean()) * whole.std() / before.std()
        else:
            mean -= (before.mean() - whole.mean()) / ratio.clip(1)
        table = pd.DataFrame({"mean": whole.mean(), "sd": whole.std(), "refined_mean": mean})
        table["refined_sd"] = table["sd"] / ratio
        table["shift"], table["sd_ratio"] = (mean - table["mean"]) / table["sd"], ratio
        return table[before.max() - before.min() > 1e-13 * before.abs().max()]

    def distance(self, sample: Sample) -> float:
        if not sample.points.size:
            return 0.0
        offset = np.linalg.solve(self.root.T, sample.masses @ sample.points - self.centre)
        return float(
            np.linalg.norm(offset) / np.quantile(np.linalg.norm(self.normals, axis=1), 0.95)
        )

    def resampled(self, sample: Sample, rng: np.random.Generator) -> xr.DataTree:
        size = len(sample.points)
        systematic = (np.arange(size) + rng.random()) / size
        picked = np.searchsorted(np.cumsum(sample.masses), systematic).clip(max=size - 1)
        corrected = self._dataset(rows(sample.draws, rng.permutation(picked)))
        return xr.DataTree.from_dict({"posterior": corrected})

    def cut_off(self, chosen: np.ndarray, rng: np.random.Generator) -> tuple[float, str | None]:
        """The share of probes that meet a failure where the posterior still has mass, and why."""
        space = self.space
        if self.has_noise:
            space = Coordinates(self.model, self.density.variables, self.draws)
        one, other = space.points[rng.integers(self.n_draws, size=(2, len(chosen)))]
        inner = space.points[chosen]
        outer = inner + (one - other) / 2
        failed = self.density(space.draws(outer, chosen)[0])[1]
        if not failed.any():
            return 0.0, None
        # A probe may leave a curved posterior long before it fails, so bisect to the wall.
        inner, outer, origins = inner[failed], outer[failed], chosen[failed]
        for _ in range(6):
            middle = (inner + outer) / 2
            beyond = self.density(space.draws(middle, origins)[0])[1][:, None]
            inner, outer = np.where(beyond, inner, middle), np.where(beyond, middle, outer)
        cut = self.density(space.draws(inner, origins)[0])[0] >= self.logp(chosen).min()
        return cut.sum() / len(chosen), _why(self.forwards, space.draws(outer, origins)[0], cut)

    def chains_disagree(self) -> bool:
        chains = np.array(np.split(self.space.points, self.posterior.sizes["chain"]))
        return bool((chains.mean(axis=1).var(axis=0) > chains.var(axis=1).mean(axis=0)).any())


def _require_marked_solves(model: pm.Model) -> None:
    """A solve that cannot be swapped would pass unchecked."""
    outputs = model.basic_RVs + model.potentials
    for var in ancestors(outputs, blockers=solutions(outputs) + inflated_variables(model)):
        op = var.owner and var.owner.op
        if isinstance(getattr(op, "core_op", op), Integrate | Solve):
            raise ValueError(
                "The data depend on a solve that cannot be refined, because it is vectorised or "
                "did not come from solve(). Use solve() itself, and ODE.batch for many subjects."
            )


def _draws_of(posterior: xr.Dataset, variables: list[TensorVariable]) -> Draws:
    if missing := [rv.name for rv in variables if rv.name not in posterior]:
        raise ValueError(
            f"The posterior has no draws of {', '.join(missing)}. Pass the model that was "
            "sampled, and leave no free variable out of `var_names`."
        )
    if not variables:
        raise ValueError("The data depend on no free variable, so there is no posterior to check.")
    draws = {rv.name: stacked(posterior[rv.name]) for rv in variables}
    for rv in variables:
        if (given := draws[rv.name].shape[1:]) != (needed := current_shape(unlabelled(rv))):
            raise ValueError(
                f"The draws of {rv.name} have shape {given}, but the model's variable has "
                f"{needed}. Pass the model that was sampled, with the data that it had then."
            )
    n_draws = len(next(iter(draws.values())))
    if n_draws < MIN_DRAWS:
        raise ValueError(f"The posterior has {n_draws} draws, but at least {MIN_DRAWS} are needed.")
    if all(np.ptp(values, axis=0).max() == 0 for values in draws.values()):
        raise ValueError("Every draw is the same: the sampler never moved. Fix that first.")
    return draws


def _why(forwards: list[ForwardModel], draws: Draws, failed: np.ndarray) -> str | None:
    """The reason for the first failure, from a forward model that can give one."""
    if not failed.any():
        return None
    point = {name: values[np.argmax(failed)] for name, values in draws.items()}
    for forward in forwards:
        if diagnose := getattr(forward, "diagnose", None):
            reports = diagnose(point)
            for i, report in enumerate(reports if isinstance(reports, list) else [reports]):
                if not report.ok:
                    return f"Subject {i}: " * isinstance(reports, list) + str(report)
    return "A forward model, or its error model, gave a result that is not finite."
