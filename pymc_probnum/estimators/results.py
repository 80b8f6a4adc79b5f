"""What the estimators return, and how it prints."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from html import escape
from typing import Any

import numpy as np


class ConvergenceWarning(RuntimeWarning):
    """An estimator stopped short of its tolerance."""


@dataclass(frozen=True, repr=False, eq=False)
class Estimate:
    """An estimator's result.

    Attributes:
        value: The estimate, a float or an array shaped like one output.
        error: Its estimated absolute error, of the same shape.
        evaluations: The number of points at which the function was really called.
        converged: Whether the tolerance was met.
        message: Why not, if not.
    """

    value: Any
    error: Any
    evaluations: int
    converged: bool
    message: str

    def _rows(self) -> dict[str, str]:
        return {
            "value": show(self.value, 12),
            "error": show(self.error, 2),
            "evaluations": f"{self.evaluations:,}",
            "converged": "yes" if self.converged else f"NO: {self.message}",
        }

    def __repr__(self) -> str:
        rows = self._rows()
        width = max(map(len, rows)) + 2
        indent = "\n  " + " " * width
        lines = [f"  {name:<{width}}" + text.replace("\n", indent) for name, text in rows.items()]
        return "\n".join([type(self).__name__, *lines])

    def _repr_html_(self) -> str:
        cell = 'style="text-align:left;white-space:pre-wrap"'
        rows = "".join(
            f"<tr><th {cell}>{name}</th><td {cell}>{escape(text)}</td></tr>"
            for name, text in self._rows().items()
        )
        return f"<table><caption>{type(self).__name__}</caption>{rows}</table>"


@dataclass(frozen=True, repr=False, eq=False)
class Integral(Estimate):
    """The result of `smolyak`.

    Attributes:
        refine: `refine(atol=, rtol=, max_evaluations=)` continues the run and returns a new
            result. No point is solved twice, and `evaluations` is the total.
    """

    refine: Callable[..., "Integral"] = field()

    def __getstate__(self) -> dict[str, Any]:
        # The integrand is often a lambda, which would keep the numbers from being pickled.
        return {**vars(self), "refine": _cannot_refine}


def _cannot_refine(**_: Any) -> Integral:
    raise RuntimeError("A pickled result keeps no solves to continue from. Call smolyak again.")


@dataclass(frozen=True, repr=False, eq=False)
class PosteriorMean(Estimate):
    """A posterior expectation.

    Attributes:
        log_evidence: The log density of the data, Gaussian normaliser included.
        log_evidence_error: Its estimated absolute error.
        method: How the integral was taken.
        sigma: The posterior mean of an unknown noise level, or an array of them; otherwise None.
        sigma_error: Its estimated absolute error.
    """

    log_evidence: float
    log_evidence_error: float
    method: str
    sigma: Any = None
    sigma_error: Any = None

    def _rows(self) -> dict[str, str]:
        evidence = f"{self.log_evidence:.10g} ± {self.log_evidence_error:.2g}"
        rows = super()._rows() | {"log evidence": evidence, "method": self.method}
        if self.sigma is not None:
            rows["sigma"] = f"{show(self.sigma, 10)} ± {show(self.sigma_error, 2)}"
        return rows


def show(value: Any, digits: int) -> str:
    formatter: Any = {"all": f"{{:.{digits}g}}".format}
    return np.array2string(np.asarray(value), formatter=formatter, threshold=24, max_line_width=72)


def shaped(flat: np.ndarray, shape: tuple[int, ...]) -> Any:
    return flat.reshape(shape) if shape else float(flat[0])


def warn_if_missed(result: Estimate, stacklevel: int = 3) -> None:
    if not result.converged:
        warnings.warn(
            f"Not converged: {result.message}. The estimated error is {np.max(result.error):.2g}.",
            ConvergenceWarning,
            stacklevel=stacklevel,
        )
