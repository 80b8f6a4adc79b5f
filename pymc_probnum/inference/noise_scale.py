"""Chooses a randomisation's scale so that its spread matches an indicator of the error."""

from collections.abc import Mapping
from dataclasses import is_dataclass, replace
from typing import Any

import numpy as np
import pytensor
import pytensor.tensor as pt
from scipy import optimize

from pymc_probnum.coercion import as_array
from pymc_probnum.distributions import seeded_ensemble
from pymc_probnum.forward import Randomisable
from pymc_probnum.inputs import current_value
from pymc_probnum.noise import Noise

_DECADES = 8  # scales from 1e-8 to 1e8 are tried
_NO_FIT = 1e9  # the distance of an ensemble that failed; SciPy needs a finite one


def calibrate_noise[N: Noise](
    forward: Randomisable,
    noise: N,
    *,
    point: Mapping[str, Any] | None = None,
    indicator: Any = None,
    draws: int = 200,
    random_seed: Any = 0,
) -> N:
    """`noise`, with its scale calibrated as Conrad et al. (2017) do.

    The scale minimises the mean Bhattacharyya distance, over the entries of the solution, between
    the ensemble and a normal distribution about the noise-free solution whose sd is the indicator.
    For centred noise that is the corrected solution, so the scale fits what the correction misses.

    Args:
        forward: The forward model.
        noise: A randomisation with a `scale`. A scale for each state keeps its proportions.
        point: Values for the variables that `forward` depends on; by default the prior's centre.
        indicator: An estimate of the solution's error, of its shape. By default the difference
            from a refined one.
        draws: The size of the ensemble.
        random_seed: Fixes the ensemble.
    """
    given: Any = noise
    if not (is_dataclass(type(noise)) and hasattr(noise, "scale")):
        raise TypeError(f"`noise` is {noise!r}, but one with a `scale` is needed.")
    scale, factor = as_array(given.scale, "scale"), pytensor.shared(1.0)
    if draws < 2 or not scale.any():
        raise ValueError(f"`draws` is {draws} and `scale` {scale}; they must exceed 1 and 0.")
    paths = seeded_ensemble(forward, replace(given, scale=factor * scale), draws, random_seed)
    noise_free, reference = forward.solution(), forward.refined()
    if noise.centred:
        noise_free = forward.perturbed(noise, pt.zeros(forward.noise_shape(noise), "float64"))
        reference = reference.refined()
    centre = np.asarray(current_value(noise_free, point))
    if indicator is None:
        indicator = current_value(reference.solution(), point) - centre
    target = as_array(indicator, "indicator") ** 2
    if target.shape != centre.shape or not np.isfinite(target + centre).all() or not target.any():
        raise ValueError(
            f"The solution and `indicator` must be finite, of shape {centre.shape}, and the "
            "indicator not all zero. Check that the solve succeeds at `point`."
        )

    @np.errstate(all="ignore")
    def distance(log_factor: float) -> float:
        factor.set_value(np.exp(log_factor))
        ensemble = np.asarray(current_value(paths, point))
        shift, variance = ensemble.mean(0) - centre, ensemble.var(0)
        total = variance + target
        terms = shift**2 / (4 * total) + np.log(total**2 / (4 * variance * target)) / 4
        # Where the solver is exact, or the noise cannot reach, no scale fits better than another.
        counted = (target > 0) & (np.ptp(ensemble, axis=0) != 0)
        return float(
            np.nan_to_num(terms[counted].mean() if counted.any() else _NO_FIT, nan=_NO_FIT)
        )

    grid = np.log(10) * np.arange(-_DECADES, _DECADES + 1) - np.log(scale.max())
    best = grid[np.argmin([distance(x) for x in grid])]
    found = optimize.minimize_scalar(
        distance, bounds=best + np.log([0.1, 10]), options={"xatol": 0.01}
    )
    return replace(given, scale=(np.exp(found.x) * scale).tolist())
