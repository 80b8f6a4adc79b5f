"""Real kernels, compiled for systems that this one is not. A missing symbol would crash there."""

import struct

import llvmlite.binding as llvm
import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest

import pymc_probnum as pmp
from pymc_probnum.backends import interrupts, runtime, xla
from pymc_probnum.compiler import jit
from pymc_probnum.compiler.functions import placeholder
from tests.compiler.support import module_for
from tests.compiler.test_edge_values import every_rule
from tests.support import PYTHON

# C99, which every system's C library exports. It lacks sincos and exp10, and LLVM's own helpers.
C99 = {
    *["malloc", "calloc", "realloc", "free", "memcpy", "memmove", "memset"],
    *["sin", "cos", "tan", "sinh", "cosh", "tanh", "erf", "erfc"],
    *["asin", "acos", "atan", "atan2", "asinh", "acosh", "atanh"],
    *["exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "pow", "sqrt", "ldexp"],
    *["floor", "ceil", "trunc", "round", "rint", "fmod", "fma", "fmin", "fmax"],
}
LIBSYSTEM = {"__sincos_stret", "__exp10", "bzero", "__bzero", "memset_pattern16"}
NTDLL = {"__chkstk"}  # the probe of a large stack frame

# On Windows, llvmlite's JIT takes ELF objects.
TARGETS = {
    jit.Target("arm64-apple-darwin23.0.0", "apple-m1", ""): LIBSYSTEM,
    jit.Target("x86_64-apple-darwin23.0.0", "skylake", ""): LIBSYSTEM,
    jit.Target("x86_64-pc-windows-msvc-elf", "generic", ""): NTDLL,
    jit.Target("aarch64-pc-windows-msvc-elf", "generic", ""): NTDLL,
    jit.Target("aarch64-unknown-linux-gnu", "generic", ""): {"sincos", "exp10"},
}


def undefined_in_elf(code):
    sections = {s.name(): s.data() for s in llvm.ObjectFileRef.from_data(code).sections()}
    symbols = struct.iter_unpack("<IBBHQQ", sections[b".symtab"])
    starts = [start for start, _, _, section, _, _ in symbols if start and not section]
    return {sections[b".strtab"][start:].split(b"\0")[0].decode() for start in starts}


def undefined_in_mach_o(code):
    position, symbol_table, undefined_and_external = 32, 2, 1
    while (command := struct.unpack_from("<6I", code, position))[0] != symbol_table:
        position += command[1]
    table, count, strings = command[2:5]
    symbols = struct.iter_unpack("<IBBHQ", code[table : table + 16 * count])
    starts = [start for start, kind, *_ in symbols if kind == undefined_and_external]
    return {code[strings + start :].split(b"\0")[0].decode().removeprefix("_") for start in starts}


@pytest.fixture(scope="module")
def sources():
    """The runtime, every scalar rule, and the value and gradient of an implicit solve."""
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    x, y, z = (placeholder() for _ in range(3))
    # LLVM likes to turn these into exp10, ldexp and powi.
    tempting = [10**x, 2.0 ** y.astype(int), x ** y.astype(int)]
    rules = [*every_rule(x, y, z).values(), *tempting]
    modules = [module_for([x, y, z], rules, [()] * len(rules), lanes) for lanes in (1, 2)]
    modules.append(xla.handler_module())
    with pytest.MonkeyPatch.context() as patch:
        load = jit.load
        patch.setattr(jit, "load", lambda module, *x: modules.append(module) or load(module, *x))
        runtime._routines.__wrapped__()
        interrupts._signal_handler.__wrapped__()
        method = pmp.ImplicitEuler(step=0.375)
        ode = pmp.ODE(lambda t, u: pt.sin(x * u[::-1]), np.ones(13), [1], method=method)
        cost = ode.solve().sum()
        pytensor.function([x], pt.grad(cost, x), mode=PYTHON)(1.0)
    return [str(module) for module in modules]


@pytest.mark.parametrize("target", TARGETS, ids=lambda target: target.triple)
def test_kernels_need_only_what_the_system_has(sources, target):
    read = undefined_in_mach_o if "apple" in target.triple else undefined_in_elf
    needed = set().union(*(read(jit.machine_code(source, target)) for source in sources))
    assert needed >= {"erf", "free", "PyGILState_Ensure"}
    foreign = {name for name in needed if not name.startswith(("pymc_probnum_", "Py"))}
    assert foreign <= C99 | TARGETS[target]
