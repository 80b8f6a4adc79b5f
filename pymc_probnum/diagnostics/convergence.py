"""The strong error of a randomised solver, and the rate at which it falls with the step."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy import optimize, special

from pymc_probnum.coercion import as_array
from pymc_probnum.distributions import DEFAULT_NOISE, seeded_ensemble
from pymc_probnum.forward import ForwardModel, Randomisable
from pymc_probnum.inputs import value_at
from pymc_probnum.noise import Noise
from pymc_probnum.ode.model import ODE


@dataclass(frozen=True, repr=False)
class ConvergenceStudy:
    """The result of `convergence_study`.

    Attributes:
        table: The strong error, with a row for each step and a column for each norm.
    """

    table: pd.DataFrame

    @property
    def rates(self) -> pd.Series:
        """For each norm, the slope of the error against the step on logarithmic axes."""
        slopes = np.polyfit(np.log(self.table.index), np.log(self.table), 1)[0]
        return pd.Series(slopes, self.table.columns, name="rate")

    def _with_rates(self) -> pd.DataFrame:
        return pd.concat([self.table, self.rates.to_frame().T]).rename_axis("step")

    def __repr__(self) -> str:
        return self._with_rates().to_string(float_format="{:.3g}".format)

    def _repr_html_(self) -> str:
        return self._with_rates().to_html(float_format="{:.3g}".format)


def convergence_study(
    forward: ForwardModel | Callable[[float], Randomisable],
    steps: Any,
    *,
    noise: Noise = DEFAULT_NOISE,
    draws: int = 200,
    powers: Sequence[float] = (2, 4),
    point: Mapping[str, Any] | None = None,
    random_seed: Any = None,
) -> ConvergenceStudy:
    """Measure each path's largest error over the output times, in L^R and Orlicz norms.

    Args:
        forward: A forward model with a fixed step, or a function from a step to a forward model.
        steps: At least two.
        noise: The randomisation.
        draws: How many paths to draw at each step.
        powers: The orders R of the L^R norms.
        point: Values for the variables that `forward` depends on; by default the initial point.
        random_seed: Fixes the paths.
    """
    steps = np.unique(as_array(steps, "steps"))[::-1]
    if len(steps) < 2 or draws < 1 or min(powers, default=1) < 1:
        raise ValueError(
            f"A rate needs two different `steps`, with `draws` and `powers` of at least 1, "
            f"but they are {steps}, {draws} and {powers}."
        )
    models, rng = [_at_step(forward, float(h)) for h in steps], np.random.default_rng(random_seed)
    exact, rows = value_at(point, _reference(models[-1]).solution()), []
    n_times = len(np.atleast_1d(exact))
    for step, model in zip(steps, models, strict=True):
        paths = value_at(point, seeded_ensemble(model, noise, draws, rng))
        if not np.isfinite(gaps := paths - exact).all():
            raise ValueError(
                f"A path at step {step:g}, or the accurate solution, is not finite. Leave that "
                "step out, or lower the noise's scale."
            )
        largest = np.linalg.norm(gaps.reshape(draws, n_times, -1), axis=2).max(1)
        norms = {f"L{power:g}": np.mean(largest**power) ** (1 / power) for power in powers}
        rows.append(norms | {"Orlicz": orlicz_norm(largest)})
    return ConvergenceStudy(pd.DataFrame(rows, pd.Index(steps, name="step")))


def _reference(finest: ForwardModel) -> ForwardModel:
    reference = finest.refined().refined()
    # A corrected method of high order comes close to that, and a tighter tolerance costs little.
    return reference.refined() if isinstance(reference, ODE) else reference


def _at_step(forward: Any, step: float) -> Any:
    if isinstance(forward, ForwardModel):
        return forward.with_step(step)
    if not callable(forward):
        raise TypeError(
            f"`forward` is a {type(forward).__name__}, but a forward model is needed, or a "
            "function from a step to one."
        )
    return forward(step)


def orlicz_norm(draws: np.ndarray) -> float:
    """The sub-Gaussian norm: the least r for which the mean of `exp((draws / r)^2)` is 2."""
    if (top := abs(draws).max()) == 0:
        return 0.0

    def excess(r: float) -> float:
        return special.logsumexp((draws / (top * r)) ** 2) - np.log(2 * len(draws))

    return float(top * optimize.brentq(excess, 0.1, 2))
