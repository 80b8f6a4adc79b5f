"""Why a solve fails, and what step would mend a failure under solver noise."""

from dataclasses import replace

import numpy as np

from pymc_probnum.forward import Evaluate
from pymc_probnum.noise import LocalErrorNoise
from pymc_probnum.ode.methods import Auto, FixedStep, Method

from .definition import Definition
from .randomised import Randomised
from .status import SolveReport, explain

_CUTS = 5  # how often a step is cut in four, in the search for one that works


def diagnosed(problem: Definition, evaluate: Evaluate, is_split: bool) -> list[SolveReport]:
    """A report for each subject. If `is_split`, a failure under the default noise comes first."""

    def reports(method: Method, is_noisy: bool = False) -> list[SolveReport]:
        solved = replace(problem, method=method)
        if is_noisy:
            report = Randomised(solved, LocalErrorNoise(), problem.schedule.whole_span).report()
        else:
            report = solved.solve()[1]
        return [explain(row, method) for row in np.atleast_2d(evaluate(report))]

    method = problem.method
    if not is_split or _all_ok(found := reports(method, is_noisy=True)):
        return reports(method)
    if not isinstance(method, FixedStep) or not _all_ok(reports(Auto())):
        return found  # the step is not to blame
    advice, shorter = "the default method, pmp.Auto()", method
    for cuts in range(1, _CUTS + 1):
        shorter = shorter.halved().halved()
        if _all_ok(reports(shorter, is_noisy=True)):
            in_parts = f"the grid with each cell cut into {4**cuts}"
            advice = in_parts if shorter.step is None else f"step={shorter.step:g}"
            break
    reason = f"The step is too long for its error to be estimated, even split. Use {advice}."
    return [report if report.ok else replace(report, reason=reason) for report in found]


def _all_ok(reports: list[SolveReport]) -> bool:
    return all(report.ok for report in reports)
