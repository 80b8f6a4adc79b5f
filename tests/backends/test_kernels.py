import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest

from pymc_probnum.backends.runtime import Outcome
from pymc_probnum.compiler import flow
from pymc_probnum.ode.queue import Queue
from tests.backends.support import BACKENDS, VectorKernel, vector_kernel


def double_if_positive(x, y):
    for i in flow.count(x.shape[0]):
        with flow.when(x.at(i) < 0):
            flow.finish(Outcome.DECLINED)
        y[i] = 2 * x.at(i)


def negate(x, y):
    for i in flow.count(x.shape[0]):
        y[i] = -x.at(i)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_second_kernel_is_compiled_once_on_first_need_and_may_fail_to(backend):
    attempts = []

    def otherwise(given):
        attempts.append(1)
        if len(attempts) == 1:
            raise LookupError("not this time")
        return vector_kernel(negate)

    x = pt.dvector()
    f = pytensor.function(
        [x], VectorKernel(double_if_positive, otherwise)(x), mode=BACKENDS[backend]
    )
    np.testing.assert_array_equal(f([1, 2]), [2, 4])
    assert not attempts
    with pytest.raises(Exception, match="printed above" if backend == "jax" else "not this time"):
        np.asarray(f([1, -2]))
    for _ in range(2):
        np.testing.assert_array_equal(f([1, -2]), [-1, 2])
    assert len(attempts) == 2


@pytest.mark.parametrize("n", [0, 1, 2, 7, 300])
def test_the_queue_is_a_stable_sort_with_nan_first(n):
    rng = np.random.default_rng(n)
    times, subjects = rng.choice([0, 1, 2.5, np.inf, np.nan], n), rng.integers(3, size=n)
    order = np.lexsort([np.where(np.isnan(times), -np.inf, times), subjects])
    (found,) = Queue().evaluate([times, subjects])
    np.testing.assert_array_equal(found, np.c_[order, subjects[order], times[order]])
