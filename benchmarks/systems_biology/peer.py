"""AMICI's side: its build, and its time for a gradient of a given accuracy."""

import logging
import math
import os
import shutil
import warnings
from dataclasses import dataclass
from pathlib import Path
from unittest.mock import patch

import numpy as np

USUAL, LOOSEST, TIGHTEST = -6, -3, -10  # powers of ten of `rtol`
ATOL_PER_RTOL = 1e-6
ROUNDING = 1e-13  # a relative error that counts as none
LEAST_SECONDS = 0.2  # over which a time is averaged


def processor_seconds() -> float:
    """With those of finished child processes, such as a C++ compiler."""
    return sum(os.times()[:4])


def _is_adjoint_only(n_states: int, n_parameters: int, n_events: int) -> bool:
    """Forward mode takes a line of C++ for each triple: in Chen's model, over a million."""
    return n_states * n_parameters * n_events > 500_000


def _sparing_forward_mode():
    """Leaving those lines out only shortens AMICI's build."""
    from amici._symbolic.de_model import DEModel

    compute = DEModel._compute_equation

    def sparing(model, name: str) -> None:
        sizes = model.num_states_solver(), model.num_par(), model.num_events()
        if name == "deltasx" and _is_adjoint_only(*sizes):
            model._eqs[name] = []
        else:
            compute(model, name)

    return patch.object(DEModel, "_compute_equation", sparing)


def load(path: Path, folder: Path):
    import petab.v1 as petab
    from amici.importers.petab.v1 import import_petab_problem

    logging.disable(logging.ERROR)
    warnings.filterwarnings("ignore", "Adjoint sensitivity")  # its errors are measured here
    start = processor_seconds()
    problem = petab.Problem.from_yaml(path)
    if petab.measurement_table_has_timepoint_specific_mappings(problem.measurement_df):
        petab.flatten_timepoint_specific_output_overrides(problem)
    with _sparing_forward_mode():
        model = import_petab_problem(problem, folder / "model", model_name=path.stem, verbose=False)
    return problem, model, processor_seconds() - start


def build(path: Path, folder: Path) -> float:
    """Its time is recorded beside it, so that each is made once."""
    shutil.rmtree(folder / "model", ignore_errors=True)
    (folder / "seconds.txt").write_text(str(seconds := load(path, folder)[2]))
    return seconds


def recorded_build(folder: Path) -> float | None:
    record = folder / "seconds.txt"
    return float(record.read_text()) if record.exists() else None


@dataclass(frozen=True, eq=False)
class Run:
    """`result` holds the log-likelihood and then its gradient. After a failure it is NaN."""

    mode: str
    power: int
    seconds: float
    result: np.ndarray


class Peer:
    def __init__(self, path: Path, folder: Path, point: dict[str, float]) -> None:
        from amici.sim.sundials.petab import v1
        from amici.sim.sundials.petab.v1._parameter_mapping import create_parameter_mapping

        self.problem, self.model, _ = load(path, folder)
        self.point, conditions = point, self.problem.get_simulation_conditions_from_measurement_df()
        self.mapping = create_parameter_mapping(self.problem, conditions, True, self.model)
        self.data = v1.create_edatas(self.model, self.problem, conditions)
        self.simulate = v1.simulate_petab
        sizes = self.model.nx_solver, self.model.np(), self.model.ne
        self.modes = ["adjoint"] if _is_adjoint_only(*sizes) else ["adjoint", "forward"]

    def run(self, mode: str, power: int, limit: float) -> Run:
        """It gives up on a condition that takes more than `limit` seconds."""
        from amici.sim.sundials import SensitivityMethod, SensitivityOrder, run_simulations

        solver = self.model.create_solver()
        solver.set_relative_tolerance(10.0**power)
        solver.set_absolute_tolerance(10.0**power * ATOL_PER_RTOL)
        if power < -8:  # its own default, for the adjoint's integrals
            solver.set_relative_tolerance_quadratures(10.0**power)
        solver.set_max_steps(10**6)
        solver.set_max_time(min(limit, 600))
        solver.set_sensitivity_order(SensitivityOrder.first)
        solver.set_sensitivity_method(getattr(SensitivityMethod, mode))
        given = {key: x for key, x in self.point.items() if key in self.mapping.free_symbols}
        found = self.simulate(
            self.problem,
            amici_model=self.model,
            solver=solver,
            problem_parameters=given,
            edatas=self.data,
            parameter_mapping=self.mapping,
            scaled_parameters=True,
            scaled_gradients=True,
        )
        times = [sum(x.cpu_time_total for x in found["rdatas"]) / 1000]
        if not math.isfinite(found["llh"]) or found["sllh"] is None:
            return Run(mode, power, times[0], np.full(1 + len(self.point), np.nan))
        result = np.array([found["llh"], *(found["sllh"].get(key, 0.0) for key in self.point)])
        while sum(times) < LEAST_SECONDS:
            again = run_simulations(self.model, solver, self.data)
            times.append(sum(x.cpu_time_total for x in again) / 1000)
        return Run(mode, power, float(np.mean(times)), result)


def compare(peer: Peer, ours: np.ndarray, reference: np.ndarray) -> dict:
    """Its fastest runs, at the usual tolerance and at our accuracy, and the errors of all three."""

    def error(result: np.ndarray) -> float:
        return float(abs(result - reference).max())

    goal, tried = max(error(ours), ROUNDING * abs(reference).max()), list[Run]()
    # The quicker mode goes first, and so limits the time that the other may take.
    seconds: dict[str, float] = {}
    for mode in peer.modes:
        seconds[mode] = peer.run(mode, USUAL, min(seconds.values(), default=math.inf) + 0.1).seconds
    for mode in sorted(seconds, key=seconds.__getitem__):
        matched = [x.seconds for x in tried if error(x.result) <= goal]
        limit = min(matched, default=max((x.seconds for x in tried), default=math.inf))
        tried.append(run := peer.run(mode, USUAL, 1.5 * limit + 0.1))
        # Loosen the tolerance for as long as it is accurate enough, or tighten it until it is.
        loosens = error(run.result) <= goal
        last, direction = (LOOSEST, 1) if loosens else (TIGHTEST, -1)
        for power in range(USUAL + direction, last + direction, direction):
            if (error(run.result) <= goal) != loosens or run.seconds > 1.5 * limit:
                break
            tried.append(run := peer.run(mode, power, 1.5 * limit + 0.1))
    tried = [x for x in tried if np.isfinite(x.result).all()]

    # Where it cannot reach our accuracy, it is held to within a factor of 2 of its own best.
    least = min(error(x.result) for x in tried)
    goal = goal if least <= goal else 2 * least
    equal = min((x for x in tried if error(x.result) <= goal), key=lambda x: x.seconds)
    usual = min(tried, key=lambda x: (abs(x.power - USUAL), x.seconds))
    errors = [error(x) for x in (ours, equal.result, usual.result)]
    return {"usual": usual, "equal": equal, "errors": errors}
