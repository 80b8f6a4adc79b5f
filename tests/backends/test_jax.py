import os
import re
import shutil
import subprocess
import sys

import jax
import numpy as np
import pytensor.tensor as pt
import pytest
import skfem
from pymc.sampling.jax import get_jaxified_graph
from pytensor.graph import vectorize_graph

import pymc_probnum as pmp
from pymc_probnum.backends import xla

TIMES = np.array([0.7, 0.3, 1.1])  # float32 rounds them off the grid, both ways
EXACT = np.exp(-0.5 * TIMES).sum(), -TIMES @ np.exp(-0.5 * TIMES)


def decay(k):
    return pmp.ODE(lambda t, y: -k * y, 1, TIMES, method=pmp.RK4(step=0.1)).solve().sum()


def rod(a):
    """The solution is x (1 - x) / (2 a), which linear elements get right at their nodes."""
    basis = skfem.Basis(skfem.MeshLine().refined(3), skfem.ElementLineP1())
    return pmp.Diffusion(basis, coefficient=a, source=1, points=[0.5]).solve().sum()


MODELS = pytest.mark.parametrize(("build", "exact"), [(decay, EXACT), (rod, (0.25, -0.5))])


def value_and_gradient(build):
    k = pt.dscalar()
    f = get_jaxified_graph([k], [build(k)])
    return jax.value_and_grad(lambda k: f(k)[0])


def calls(f, *platforms):
    lowered = jax.jit(f).trace(0.5).lower(lowering_platforms=platforms or None)
    return re.findall(r"custom_call @(\w+)", lowered.as_text())


def test_value_and_gradient_share_one_taped_solve(monkeypatch):
    ops, call = set(), xla.call
    monkeypatch.setattr(xla, "call", lambda op, *rest: ops.add(op) or call(op, *rest))
    both = value_and_gradient(decay)
    np.testing.assert_allclose(both(0.5), EXACT, rtol=1e-6)
    assert [op.taped for op in ops] == [True, True]
    assert calls(both) == ["pymc_probnum_kernel"] * 2


@MODELS
@pytest.mark.filterwarnings("ignore:Explicitly requested dtype")
def test_32_bit_defaults(build, exact):
    with jax.enable_x64(False):
        both = value_and_gradient(build)
        found = jax.jit(both)(0.5), jax.vmap(jax.jit(both))(np.array([0.5], "float32"))
    assert found[0][0].dtype == "float32"
    np.testing.assert_allclose([np.ravel(x) for x in found], [exact] * 2, rtol=1e-5)


@pytest.mark.filterwarnings("ignore:Explicitly requested dtype")
def test_32_bit_defaults_under_pytensors_own_vectorisation():
    def twice(k):
        single = pt.dscalar()
        return vectorize_graph(decay(single), {single: pt.stack([k, k])}).mean()

    with jax.enable_x64(False):
        np.testing.assert_allclose(value_and_gradient(twice)(0.5), EXACT, rtol=1e-5)


@pytest.fixture
def unknown_version(monkeypatch):
    monkeypatch.setattr(xla, "_installed_version", lambda: (1, 0))
    monkeypatch.setattr(xla, "_has_handler", xla._has_handler.__wrapped__)


@MODELS
@pytest.mark.parametrize("x64", [True, False])
@pytest.mark.usefixtures("unknown_version")
def test_an_unknown_interface_is_refused_for_the_route_of_other_devices(build, exact, x64):
    with jax.enable_x64(x64), pytest.warns(UserWarning) as caught:
        both = value_and_gradient(build)
        np.testing.assert_allclose(jax.jit(both)(0.5), exact, rtol=1e-5)
        assert all("callback" in name for name in calls(both))
    assert any("has version (1, 0)" in str(warning.message) for warning in caught)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="the other tests run on the GPU")
def test_a_gpu_is_never_asked_to_run_a_kernel():
    """With no GPU, JAX gets as far as the callback that would fetch the arrays from one."""
    with pytest.raises(ValueError, match="lowering platform cuda") as caught:
        calls(value_and_gradient(decay), "cuda")
    assert "pure_callback_lowering" in [frame.name for frame in caught.traceback]


@pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler")
def test_the_positions_in_xlas_structs_are_those_of_its_header():
    assert xla._installed_version() in xla.KNOWN_VERSIONS
    source = '#include "xla/ffi/api/c_api.h"\n' + "".join(
        f"static_assert(offsetof(XLA_FFI_{struct}, {name}) == {8 * word});\n"
        for struct, fields in xla.WORDS.items()
        for name, word in fields.items()
    )
    command = ["g++", "-std=c++17", "-fsyntax-only", f"-I{jax.ffi.include_dir()}", "-xc++", "-"]
    subprocess.run(command, input=source, text=True, check=True)


SCRIPT = """
import jax, numpy as np, pymc as pm, pymc_probnum as pmp
jax.config.update("jax_default_device", jax.devices()[1])
with pm.Model():
    k, times = pm.LogNormal("k"), np.array([0.3, 0.7, 1.1])
    ode = pmp.ODE(lambda t, y: -k * y, 1, times, method=pmp.RK4(step=0.1))
    pm.Normal("y", ode.solve(), 0.01, observed=np.exp(-0.5 * times))
    fit = pm.sample(200, tune=200, chains=2, nuts_sampler="numpyro", random_seed=0, quiet=True)
print(jax.config.jax_enable_x64, fit.posterior["k"].mean().item())
"""


@pytest.mark.slow
def test_numpyro_in_float32_on_two_devices_of_which_the_second_is_the_default():
    environment = os.environ | {"PYTENSOR_FLAGS": "floatX=float32", "JAX_NUM_CPU_DEVICES": "2"}
    printed = subprocess.check_output([sys.executable, "-c", SCRIPT], env=environment, text=True)
    x64, mean = printed.split()[-2:]
    assert (x64, float(mean)) == ("False", pytest.approx(0.5, abs=0.005))
