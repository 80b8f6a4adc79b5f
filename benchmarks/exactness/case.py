"""A small inverse problem, written once for PyMC and once with an independent, exact solver."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from zlib import crc32

import numpy as np
import pymc as pm
from scipy import stats

PRIOR_SD = 0.4  # of each logarithm


@dataclass(frozen=True)
class Likelihood:
    """The data's distribution about a mean, given a scale: in SciPy, and in PyMC."""

    law: Callable[[Any, Any], Any]
    variable: Callable[..., Any]

    def log_density(self, data, mean, scale):
        law = self.law(mean, scale)
        return (law.logpmf if hasattr(law.dist, "pmf") else law.logpdf)(data).sum(axis=-1)


NORMAL = Likelihood(stats.norm, lambda m, s, y: pm.Normal("y", m, s, observed=y))
LOG_NORMAL = Likelihood(
    lambda m, s: stats.lognorm(s, scale=m),
    lambda m, s, y: pm.LogNormal("y", pm.math.log(m), s, observed=y),
)
STUDENT = Likelihood(
    lambda m, s: stats.t(4, m, s), lambda m, s, y: pm.StudentT("y", 4, mu=m, sigma=s, observed=y)
)
POISSON = Likelihood(lambda m, _: stats.poisson(m), lambda m, _, y: pm.Poisson("y", m, observed=y))
BINOMIAL = Likelihood(
    lambda m, n: stats.binom(n, m), lambda m, n, y: pm.Binomial("y", n, m, observed=y)
)
NEGATIVE_BINOMIAL = Likelihood(
    lambda m, a: stats.nbinom(a, a / (a + m)),
    lambda m, a, y: pm.NegativeBinomial("y", mu=m, alpha=a, observed=y),
)


@dataclass(frozen=True)
class Case:
    """Positive parameters with log-normal priors, and data simulated by the exact solver.

    Attributes:
        solve: From the parameters, as PyMC variables, to the data's mean.
        exact: The same in NumPy. Each parameter is a column `(n, 1)`, and the result is `(n, m)`.
        scale: That of the likelihood. If None, it is the last parameter.
        other_modes: Parameters near each further mode of the posterior.
    """

    name: str
    solve: Callable[..., Any]
    exact: Callable[..., np.ndarray]
    truth: dict[str, float]
    scale: float | None
    likelihood: Likelihood = NORMAL
    other_modes: tuple[tuple[float, ...], ...] = ()

    @property
    def true_logs(self):
        return np.log([*self.truth.values()])

    @property
    def prior_means(self):
        """Off the truth, so that the priors give nothing away."""
        return self.true_logs + PRIOR_SD / 2 * (-1) ** np.arange(len(self.truth))

    def _split(self, parameters):
        if self.scale is None:
            return parameters[:-1], parameters[-1]
        return parameters, self.scale

    def data(self, seed):
        parameters, scale = self._split(np.exp(self.true_logs)[:, None, None])
        law = self.likelihood.law(self.exact(*parameters), scale)
        return law.rvs(
            random_state=np.random.default_rng([seed, crc32(self.name.encode())])
        ).ravel()

    def log_prior(self, logs):
        return stats.norm(self.prior_means, PRIOR_SD).logpdf(logs).sum(axis=1)

    def log_posterior(self, logs, data):
        """Of the exact equation, at each row of logarithms."""
        parameters, scale = self._split(np.exp(logs).T[..., None])
        with np.errstate(all="ignore"):
            logp = self.likelihood.log_density(data, self.exact(*parameters), scale)
        return np.where(np.isnan(logp), -np.inf, logp) + self.log_prior(logs)

    def priors(self):
        pairs = zip(self.truth, self.prior_means, strict=True)
        return [pm.LogNormal(name, mean, PRIOR_SD) for name, mean in pairs]

    def model(self, data):
        with pm.Model() as model:
            parameters, scale = self._split(self.priors())
            self.likelihood.variable(self.solve(*parameters).ravel(), scale, data)
        return model

    def draws(self, posterior):
        """A fit's draws, as `(chain, draw, parameter)`."""
        return np.dstack([posterior[name] for name in self.truth])


class Hierarchy(Case):
    """The parameters are a median, a spread, and one rate for each subject."""

    def log_prior(self, logs):
        upper = stats.norm(self.prior_means[:2], PRIOR_SD).logpdf(logs[:, :2])
        lower = stats.norm(logs[:, :1], np.exp(logs[:, 1:2])).logpdf(logs[:, 2:])
        return upper.sum(axis=1) + lower.sum(axis=1)

    def priors(self):
        median = pm.LogNormal("median", self.prior_means[0], PRIOR_SD)
        spread = pm.LogNormal("spread", self.prior_means[1], PRIOR_SD)
        return [pm.LogNormal("own", pm.math.log(median), spread, shape=len(self.truth) - 2)]

    def draws(self, posterior):
        return np.dstack([posterior[name] for name in ("median", "spread", "own")])
