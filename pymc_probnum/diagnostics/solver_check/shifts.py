"""How far the refined posterior's means and sds lie from a fit's, with the Monte Carlo errors."""

import numpy as np
import pandas as pd
from scipy import special, stats

from .chains import varies
from .psis import ImportanceWeights

COLUMNS = ["refined_mean", "refined_sd", "shift", "sd_ratio", "shift_mcse", "sd_ratio_mcse"]
_TEMPERED_SPREAD = 0.5  # of the log-weights, which leaves an efficiency of 78%


def unrefined(before: pd.DataFrame) -> pd.DataFrame:
    """The table of a fit whose refined posterior is unknown."""
    table = pd.DataFrame({"mean": before.mean(), "sd": before.std()})
    return table.reindex(columns=[*table, *COLUMNS])[varies(before)]


@np.errstate(all="ignore")
def compared(
    before: pd.DataFrame,
    after: pd.DataFrame,
    chosen: np.ndarray,
    weights: ImportanceWeights,
    ess: pd.Series,
) -> pd.DataFrame:
    """The table of shifts.

    Moving and weighting each change the moments of the same draws, so the error of each change is
    far below that of a moment: the sd of the draws' influences, over the root of their number.

    Args:
        before: All the fit's draws, with a column for each quantity.
        after: The same, after any move towards the refined posterior.
        chosen: Which rows have weights.
        weights: From those rows of `after` to the refined posterior.
        ess: The effective size of all the draws, for the quantities where it is known.
    """
    table = unrefined(before)
    old, new = before[table.index].to_numpy(), after[table.index].to_numpy()
    n_effective = ess.reindex(table.index).fillna(ess.median()).fillna(len(old)).to_numpy()
    offset, scale, variances = _reweighting(new[chosen], weights)
    variances *= 1 / len(chosen) - 1 / len(old) + 1 / n_effective

    stretch = new.std(axis=0) / old.std(axis=0)
    variances[0] *= stretch**2

    table["refined_mean"] = new.mean(axis=0) + offset * new.std(axis=0)
    table["refined_sd"] = table["sd"] * stretch * scale
    table["shift"] = (table["refined_mean"] - table["mean"]) / table["sd"]
    table["sd_ratio"] = table["sd"] / table["refined_sd"]
    if after is not before:
        u, v = _standardised(old), _standardised(new)
        influences = stretch * v - u - table["shift"].to_numpy() * u**2 / 2, (v**2 - u**2) / 2
        variances += np.var(influences, axis=1) / n_effective
    table["shift_mcse"] = np.sqrt(variances[0])
    table["sd_ratio_mcse"] = np.sqrt(variances[1]) * table["sd_ratio"]
    return table


def tempered(weights: ImportanceWeights) -> tuple[np.ndarray, float]:
    """Weights that can be used, and the power of the ratios that they stand for."""
    if weights.usable:
        return weights.values, 1.0
    ratios = weights.log_ratios
    spread = stats.iqr(ratios[np.isfinite(ratios)], scale="normal")
    power = _TEMPERED_SPREAD / max(spread, _TEMPERED_SPREAD)
    return special.softmax(power * ratios), power


def _reweighting(values: np.ndarray, weights: ImportanceWeights) -> tuple[np.ndarray, ...]:
    """The weighted mean and sd of standardised values; the variances of a draw's influences.

    Those are on the mean and on the log of the sd. Many small shifts together ruin the weights.
    They are then tempered, and the result is extrapolated as it would be for a Gaussian.
    """
    z, (masses, power) = _standardised(values), tempered(weights)
    mean = masses @ z
    variance = np.where(z.any(axis=0), masses @ (z - mean) ** 2, 1).clip(1e-12)
    precision = np.where(variance < 1, 1 + (1 / variance - 1) / power, variance ** (-1 / power))
    gain = len(z) * masses[:, None]
    influences = gain * (z - mean) - z, (gain * ((z - mean) ** 2 / variance - 1) - z**2) / 2
    variances = np.var(influences, axis=1) / power**2
    # A posterior that narrows on the way moves less. What may be noise in that does not count.
    narrowing = ((precision - 6 * np.sqrt(variances[1] / len(z))) * variance).clip(1)
    return mean / (power * narrowing), precision**-0.5, variances / narrowing**2


def _standardised(values: np.ndarray) -> np.ndarray:
    deviations = values - values.mean(axis=0)
    return np.where(np.ptp(values, axis=0) > 0, deviations / deviations.std(axis=0), 0)
