import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import numpy as np
import pytest
from scipy import stats

import pymc_probnum as pmp

PRIORS = [stats.uniform(-1, 2)] * 3


def smooth(x):
    return np.exp(x[:, 0] + x[:, 1] / 3 + x[:, 2] / 9)


class FailsOnce:
    def __init__(self, error):
        self.error, self.solved = error, []

    def __call__(self, x):
        if len(self.solved) > 30 and self.error:
            error, self.error = self.error, None
            raise error
        self.solved.extend(map(bytes, x))
        return smooth(x)


@pytest.mark.parametrize(
    ("error", "threads"), [(KeyboardInterrupt, 0), (RuntimeError, 0), (RuntimeError, 2)]
)
def test_a_stopped_integral_resumes(error, threads):
    f = FailsOnce(error("stop"))
    with ThreadPoolExecutor(threads) if threads else nullcontext() as executor:
        with pytest.raises(error) as caught:
            pmp.smolyak(f, PRIORS, executor=executor)
        result = caught.value.resume()
    assert result.value == pmp.smolyak(smooth, PRIORS).value
    assert result.evaluations == len(f.solved) == len(set(f.solved))


def test_a_stopped_problem_keeps_its_solves():
    f = FailsOnce(KeyboardInterrupt())
    problem = pmp.InverseProblem(f, PRIORS, sigma=1)
    with pytest.raises(KeyboardInterrupt):
        problem.posterior_mean(1.5)
    kept, result = len(f.solved), problem.posterior_mean(1.5)
    assert result.value == pmp.InverseProblem(smooth, PRIORS, sigma=1).posterior_mean(1.5).value
    assert kept + result.evaluations == len(f.solved) == len(set(f.solved))


@pytest.mark.slow
def test_dask_gives_the_serial_answer_even_if_a_worker_dies(tmp_path):
    distributed = pytest.importorskip("distributed")
    marker = tmp_path / "died"

    def fatal_once(x):
        if (x[:, 1] == 1).any() and not marker.exists():
            marker.touch()
            os._exit(1)
        return np.exp(x[:, 0] + x[:, 1] / 3 + x[:, 2] / 9)

    options = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with (
        distributed.LocalCluster(n_workers=2, **options) as cluster,
        cluster.get_client() as client,
    ):
        result = pmp.smolyak(fatal_once, PRIORS, rtol=1e-3, executor=client.get_executor())
    serial = pmp.smolyak(smooth, PRIORS, rtol=1e-3)
    assert marker.exists()
    assert (result.value, result.evaluations) == (serial.value, serial.evaluations)
