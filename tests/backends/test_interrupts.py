"""Ctrl-C. The kernels here never end by themselves, so a deaf one hangs its test."""

import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest

import pymc_probnum as pmp
from pymc_probnum.backends import interrupts
from pymc_probnum.backends.interrupts import interrupted, new_watch, raise_if_interrupted
from pymc_probnum.backends.numba_op import NumbaOp
from pymc_probnum.compiler import flow
from tests.backends.support import BACKENDS, VectorKernel


def spin_while_positive(x, y):
    with flow.loop() as leave_if:
        y[0] = x.at(0)
        leave_if((x.at(0) <= 0) | interrupted())


def _spin(x):
    watch = new_watch()
    while x[0] > 0:
        raise_if_interrupted(watch, 100)
    return x.copy()


class Spin(NumbaOp):
    kernel, n_differentiable = _spin, 0

    def output_shape(self, shape):
        return shape


@contextmanager
def ctrl_c(handler=signal.default_int_handler):
    """It comes once a kernel has polled: that is, in the middle of a solve."""
    polled, watch, poll = threading.Event(), sys.monitoring, interrupts._poll.__code__

    def press():
        polled.wait()
        signal.raise_signal(signal.SIGINT)

    earlier = signal.signal(signal.SIGINT, handler)
    watch.use_tool_id(tool := 4, "ctrl_c")
    watch.register_callback(tool, watch.events.PY_RETURN, lambda *_: polled.set())
    watch.set_local_events(tool, poll, watch.events.PY_RETURN)
    threading.Thread(target=press, daemon=True).start()
    try:
        yield
    finally:
        watch.set_local_events(tool, poll, 0)
        watch.free_tool_id(tool)
        signal.signal(signal.SIGINT, earlier)


def spinner(op, backend):
    x = pt.dvector()
    f = pytensor.function([x], op(x), mode=BACKENDS[backend])
    return lambda value: np.asarray(f([value])).item()


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("op", [VectorKernel(spin_while_positive), Spin()], ids=["ir", "numba"])
def test_it_stops_a_kernel_and_the_next_call_works(op, backend):
    if backend == "jax" and sys.platform == "win32":
        pytest.skip("XLA's threads see the signal only on POSIX systems")
    spin = spinner(op, backend)
    with ctrl_c(), pytest.raises(KeyboardInterrupt):
        spin(1.0)
    assert spin(-1.0) == -1


@pytest.mark.parametrize("backend", ["python", "numba"])
def test_a_users_own_handler_decides(backend):
    def handler(*_):
        raise TimeoutError("mine")

    with ctrl_c(handler), pytest.raises(TimeoutError, match="mine"):
        spinner(VectorKernel(spin_while_positive), backend)(1.0)


def test_it_stops_the_threads_that_the_main_one_waits_for():
    spin = spinner(Spin(), "python")
    with ctrl_c(), pytest.raises(KeyboardInterrupt), ThreadPoolExecutor(1) as pool:
        futures = [pool.submit(spin, 1.0) for _ in range(3)]
        while True:
            wait(futures, timeout=0.01)
    assert all(isinstance(future.exception(), KeyboardInterrupt) for future in futures)


def long_solve(k):
    """It takes many minutes."""
    method = pmp.RK4(step=1e-3)
    return pmp.ODE(lambda t, y: pt.sin(k * y + t), np.arange(200), [9e4], method=method).solve()


def test_it_stops_an_ode():
    k = pt.dscalar()
    with ctrl_c(), pytest.raises(KeyboardInterrupt):
        long_solve(k).eval({k: 1}, mode=BACKENDS["python"])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("sampler", ["nutpie", "pymc", "numpyro", "blackjax"])
def test_it_stops_every_sampler(sampler):
    """A sampler either raises, or returns the draws that it has: here, none."""
    with pm.Model(), ctrl_c():
        pm.Normal("y", long_solve(pm.Normal("k")).sum(), observed=0)
        with suppress(KeyboardInterrupt):
            fit = pm.sample(chains=1, nuts_sampler=sampler, quiet=True)
            assert "posterior" not in fit or not fit.posterior.sizes.get("draw")
