"""Each kind of forward model, in each use, with each sampler and each tool.

Every combination gives the right answer or is in `REFUSED`. The quick tests hold all the refusals,
and `QUICK`, which covers each kind, use, sampler and tool. The rest are marked slow.
"""

from functools import cache
from itertools import product

import pytensor
import pytest

import pymc_probnum as pmp
from tests.fits import fit_of

from .models import ADAPTIVE, KINDS, USES, model_of, posterior
from .samplers import SAMPLERS
from .tools import FORWARD_TOOLS, TOOLS

PLAIN = ("solve", "RandomSolution")
ACTIONS = [*SAMPLERS, *TOOLS]
CELLS = [*product(KINDS, USES, ACTIONS), *product(KINDS, ["alone"], FORWARD_TOOLS)]

# Kinds, uses, actions, and the message. The first row that matches counts.
REFUSED = [
    (KINDS, PLAIN, ["sample_solution", "compute_log_likelihood"], "no observed InflatedNormal"),
    (KINDS, ["InflatedNormal"], ["from_model"], "quadrature needs pm.Normal"),
    ([*ADAPTIVE, "Diffusion", "Simulator"], ["alone"], ["convergence_study"], "no step to vary"),
]

# For each model its sampler, whose draws the tools then take, and those tools.
QUICK = {
    ("adaptive", "solve"): ["blackjax", "from_model", "pymc_log_likelihood"],
    ("stiff", "InflatedNormal"): ["MAP"],
    ("fixed-step", "InflatedNormal"): ["nutpie", "pymc", "check_solver", "predictive"],
    ("implicit", "InflatedNormal"): ["SMC", "sample_solution", "compute_log_likelihood"],
    ("batch", "RandomSolution"): ["ADVI", "coverage_study", "do"],
    ("Diffusion", "solve"): ["numpyro", "check_solver"],
    ("Heat", "InflatedNormal"): ["Slice", "pymc_log_likelihood", "pickle"],
    ("Simulator", "RandomSolution"): ["MAP", "find_start"],
    ("Diffusion", "alone"): ["calibrate_noise"],
    ("batch", "alone"): ["convergence_study"],
}
# The other models' tools take draws from each NUTS in turn.
NUTS = ["nutpie", "pymc", "numpyro", "blackjax"]


def refusal(cell):
    for *choices, message in REFUSED:
        if all(part in allowed for part, allowed in zip(cell, choices, strict=True)):
            return message
    return None


def is_quick(kind, use, action):
    return action in QUICK.get((kind, use), ())


@pytest.fixture(autouse=True)
def without_the_c_compiler():
    with pytensor.config.change_flags(cxx=""):
        yield


@cache
def fitted(kind, use, sampler):
    return SAMPLERS[sampler](model_of(kind, use))


def draws_for_tools(kind, use):
    sampler = NUTS[(list(KINDS).index(kind) + USES.index(use)) % len(NUTS)]
    if (first := QUICK.get((kind, use), [sampler])[0]) not in ("ADVI", "MAP"):
        sampler = first
    return fitted(kind, use, sampler)


def check_sampler(kind, use, sampler):
    fit, expected = fitted(kind, use, sampler), posterior(kind, use)
    found = pmp.compare_posteriors({sampler: fit}, var_names=["k"]).iloc[0]
    assert found["mean"] == pytest.approx(expected.mean, abs=0.4 * expected.sd)
    if (use, sampler) == ("RandomSolution", "ADVI"):
        expected = posterior(kind, "solve")  # a mean field has the width given the noise
    if sampler != "MAP":
        assert found["sd"] == pytest.approx(expected.sd, rel=0.3)
    if sampler in NUTS:
        assert not fit.sample_stats["diverging"].any()


def check(kind, use, action, fit):
    if action in SAMPLERS:
        check_sampler(kind, use, action)
    elif action in TOOLS:
        TOOLS[action](kind, use, fit)
    else:
        FORWARD_TOOLS[action](kind)


@pytest.mark.parametrize(
    ("kind", "use", "action"),
    [
        pytest.param(*cell, marks=() if is_quick(*cell) else pytest.mark.slow)
        for cell in CELLS
        if not refusal(cell)
    ],
)
def test_it_works(kind, use, action):
    check(kind, use, action, lambda: draws_for_tools(kind, use))


@pytest.mark.parametrize(("kind", "use", "action"), [*filter(refusal, CELLS)])
def test_it_is_refused(kind, use, action):
    with pytest.raises((TypeError, ValueError), match=refusal((kind, use, action))):
        check(kind, use, action, lambda: fit_of(k=[0.5] * 4))


def test_the_quick_sample_covers_every_part():
    quick = [cell for cell in CELLS if is_quick(*cell) and not refusal(cell)]
    assert {part for cell in quick for part in cell} == {part for cell in CELLS for part in cell}
