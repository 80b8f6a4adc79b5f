"""What `coverage_study` found."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import xarray as xr
from scipy import stats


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
