"""One decay problem, written in the many ways that PyMC allows.

Each model takes the ODE's method. Its data come from a rate of 0.5 and a start at 2.
"""

import warnings

import numpy as np
import pymc as pm
import pymc.dims as pmd
import pytensor.tensor as pt
from pymc.distributions.transforms import ordered
from pytensor.graph import vectorize_graph

import pymc_probnum as pmp
from tests.support import decay

TIMES = np.arange(1.0, 6)
DATA = 2 * np.exp(-0.5 * TIMES)
SIGMA = 0.02
MODELS = {}


def model(write):
    def build(method):
        with (
            pm.Model(coords={"time": TIMES, "site": ["n", "s"]}) as built,
            warnings.catch_warnings(),
        ):
            warnings.simplefilter("ignore", pm.exceptions.ImputationWarning)
            changed = write(
                lambda k, times=TIMES: pmp.ODE(decay, 2, times, args=(k,), method=method)
            )
        return changed or built

    MODELS[write.__name__] = build
    return build


def rate():
    return pm.LogNormal("k", -0.7, 0.3)


def observe(ode, k):
    """`rate` is the same quantity in every model."""
    pm.Normal("y", ode(pm.Deterministic("rate", k)).solve(), SIGMA, observed=DATA, dims="time")


@model
def plain(ode):
    observe(ode, rate())


@model
def correlated(ode):
    sd = pm.LogNormal.dist(-1, 0.2, size=2)
    chol, *_ = pm.LKJCholeskyCov("chol", n=2, eta=4, sd_dist=sd)
    observe(ode, 0.5 * pt.exp((chol @ pm.Normal("z", dims="site"))[1]))


@model
def truncated(ode):
    observe(ode, pm.Truncated("k", pm.Gamma.dist(5, 10), lower=0.1, upper=pm.Uniform("top", 1, 2)))


@model
def zero_sum(ode):
    observe(ode, 0.5 * pt.exp(pm.ZeroSumNormal("effects", 0.3, shape=3)[0]))


@model
def simplex(ode):
    observe(ode, pm.Dirichlet("shares", [4, 2, 2])[0])


@model
def in_order(ode):
    observe(ode, pm.Normal("ks", 0.5, 0.1, shape=2, transform=ordered, initval=[0.4, 0.6])[1])


@model
def mixture_prior(ode):
    observe(ode, pm.NormalMixture("k", [0.5, 0.5], [0.4, 0.6], 0.1))


@model
def discrete(ode):
    observe(ode, pm.Normal("k", 0.1, 0.003) * pm.DiscreteUniform("n", 1, 12))


@model
def indexed(ode):
    observe(ode, pm.Normal("k", [0.1, 0.5, 0.9], 0.03)[pm.Categorical("which", [0.6, 0.1, 0.3])])


@model
def imputed(ode):
    k = pm.Deterministic("rate", rate())
    pm.Normal("y", ode(k).solve(), SIGMA, observed=np.r_[DATA[:2], np.nan, DATA[3:]], dims="time")


@model
def imputed_counts(ode):
    counts = np.ma.masked_where(TIMES == 3, np.round(1000 * DATA).astype(int))
    pm.Poisson("y", 1000 * ode(pm.Deterministic("rate", rate())).solve(), observed=counts)


@model
def imputed_jointly(ode):
    mean, cov = ode(pm.Deterministic("rate", rate())).solve(), SIGMA**2 * (np.eye(5) + 0.3)
    pm.MvNormal("y", mean, cov, observed=np.r_[DATA[:2], np.nan, DATA[3:]])


@model
def labelled(ode):
    k = pmd.LogNormal("k", -0.7, 0.3, dims="site") * pmd.math.exp(pmd.Normal("shift", 0, 0.01))
    k = pmd.Deterministic("rate", k.isel(site=0))
    mean, data = (pmd.as_xtensor(x, dims=("time",)) for x in (ode(k).solve(), DATA))
    pmd.Normal("y", mean, pmd.LogNormal("sigma", np.log(SIGMA), 0.1), observed=data)


@model
def labelled_and_inflated(ode):
    k = pmd.Deterministic("rate", 0.5 + pmd.ZeroSumNormal("k", 0.1, core_dims="site").isel(site=0))
    pmp.InflatedNormal("y", ode(k), sigma=SIGMA, observed=DATA, dims="time")


@model
def minibatch(ode):
    times, data = pm.Minibatch(TIMES, DATA, batch_size=2)
    mean = ode(pm.Deterministic("rate", rate()), times).solve()
    pm.Normal("y", mean, SIGMA, observed=data, total_size=len(DATA))


@model
def intervened(ode):
    observe(ode, rate() * pm.Deterministic("factor", pm.Normal("dose", 3) ** 2))
    return pm.do(pm.modelcontext(None), {"factor": 1.0})


@model
def intervened_and_inflated(ode):
    k = pm.Deterministic("rate", rate() * pm.Normal("factor", 3))
    pmp.InflatedNormal("y", ode(k), sigma=pm.HalfNormal("sigma"), observed=DATA, dims="time")
    return pm.do(pm.modelcontext(None), {"factor": 1.0, "sigma": SIGMA})


@model
def nested(ode):
    with pm.Model("inner"):
        k = rate()
    k = pm.Deterministic("rate", k * pm.Normal("k", 1, 0.01))
    with pm.Model("data"):
        pm.Normal("y", pmp.RandomSolution("z", ode(k)), SIGMA, observed=DATA)


@model
def namesakes(ode):
    """PyTensor itself calls a mean "mean", and only RandomSolution makes solver noise."""
    parts = pm.Normal("mean", 0.5, 0.1, shape=2)
    shadow = pt.exp(pm.Normal("k_noise", 0, 0.01))
    shadow.name = "k_noise"
    observe(ode, parts.mean() * shadow)


@model
def vectorised(ode):
    rates = pm.LogNormal("k", -0.7, 0.3, dims="site")
    pm.Deterministic("rate", rates[0])
    mean = pt.vectorize(lambda k: ode(k).solve(), "()->(n)")(rates)
    pm.Normal("y", mean, SIGMA, observed=[DATA, DATA])


@model
def vectorised_twice(ode):
    """The first time over a variable with no name, and the second time over another."""
    rates, stretch = pm.LogNormal("k", -0.7, 0.3, dims="site"), pt.scalar()
    k = rates.max()
    pm.Deterministic("rate", k)
    solutions = vectorize_graph(ode(k, stretch * TIMES).solve(), {k: rates})
    mean = vectorize_graph(solutions, {stretch: pt.constant([1.0, 2.0, 1.0])})
    pm.Normal("y", mean, SIGMA, observed=[[x, x] for x in (DATA, DATA**2 / 2, DATA)])


@model
def custom(ode):
    def dist(k, size):
        return pm.Normal.dist(ode(k).solve(), SIGMA, size=size)

    pm.CustomDist("y", pm.Deterministic("rate", rate()), dist=dist, observed=DATA)


@model
def chained(ode):
    """The rate is itself a solution, which is 0.5 if k is."""
    first = ode(rate()).solve()[0] / DATA[0] / 2
    pmp.InflatedNormal("y", ode(pm.Deterministic("rate", first)), sigma=SIGMA, observed=DATA)


@model
def latent(ode):
    state = pm.Normal("state", ode(pm.Deterministic("rate", rate())).solve(), SIGMA)
    pm.Normal("y", state, SIGMA, observed=DATA)


@model
def replicated(ode):
    forward = ode(pm.Deterministic("rate", rate()))
    pmp.InflatedNormal("y", forward, sigma=SIGMA, observed=[DATA, DATA], dims=("site", "time"))


@model
def replicated_noise(ode):
    z = pmp.RandomSolution("z", ode(pm.Deterministic("rate", rate())), dims=("site", "time"))
    pm.Normal("y", z[1], SIGMA, observed=DATA)


@model
def inflated_mixture(ode):
    forward = ode(pm.Deterministic("rate", rate()))
    parts = [pmp.InflatedNormal.dist(forward, sigma=sigma) for sigma in (SIGMA, 10 * SIGMA)]
    pm.Mixture("y", [0.7, 0.3], parts, observed=DATA)


@model
def censored(ode):
    measured = pm.Normal.dist(ode(pm.Deterministic("rate", rate())).solve(), SIGMA)
    pm.Censored("y", measured, lower=0.2, observed=DATA.clip(0.2))


@model
def own_density(ode):
    def logp(value, k):
        return pm.logp(pm.Normal.dist(ode(k).solve(), SIGMA), value)

    pm.CustomDist("y", pm.Deterministic("rate", rate()), logp=logp, observed=DATA)


@model
def custom_inflated(ode):
    def dist(k, size):
        return pmp.InflatedNormal.dist(ode(k), sigma=SIGMA, size=size)

    k = pm.Deterministic("rate", rate())
    pm.CustomDist("y", k, dist=dist, signature="()->(n)", observed=DATA)
