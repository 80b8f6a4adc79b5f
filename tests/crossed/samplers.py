"""Each way to fit a model, as a function from the model to a tree with a posterior."""

from functools import partial

import pymc as pm
import pytensor

from tests.support import PYTHON

# Every NUTS runs its own backend. The others share its graphs, so they skip the compiler.
INTERPRETED = {"mode": PYTHON}
QUIET = {"random_seed": 1, "progressbar": False}
ONE_CHAIN = {"chains": 1, "compute_convergence_checks": False, **QUIET}


def nuts(model, name):
    return pm.sample(300, tune=150, nuts_sampler=name, model=model, **ONE_CHAIN)


def slice_sampler(model):
    """The solver's noise, if any, is left to NUTS."""
    with model:
        step = pm.Slice([model["k"]], w=0.2, compile_kwargs=INTERPRETED)
        return pm.sample(200, tune=50, step=step, compile_kwargs=INTERPRETED, **ONE_CHAIN)


def smc(model):
    return pm.sample_smc(300, model=model, compile_kwargs=INTERPRETED, **ONE_CHAIN)


def advi(model):
    options = {"obj_optimizer": pm.adam(learning_rate=0.003), "start_sigma": {"k_log__": 0.07}}
    with model, pytensor.config.change_flags(mode=PYTHON):
        return pm.fit(400, **options, **QUIET).sample(200, random_seed=1)


def optimiser(model):
    options = {"compile_kwargs": INTERPRETED, "return_inferencedata": True, "jitter": False}
    return pm.find_MAP(model=model, **options, **QUIET)


SAMPLERS = {name: partial(nuts, name=name) for name in ("nutpie", "pymc", "numpyro", "blackjax")}
SAMPLERS |= {"Slice": slice_sampler, "SMC": smc, "ADVI": advi, "MAP": optimiser}
