"""Turns a module into machine code, cached on disk."""

import hashlib
import uuid
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import llvmlite
import llvmlite.binding as llvm
import numpy as np
import pytensor
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target

from .foreign import Late
from .ir import Module

# Other compiled code holds bare addresses of these, so they stay for the life of the process.
_LOADED: list[Any] = []


class Target(NamedTuple):
    """A system and its processor."""

    triple: str
    cpu: str
    features: str

    def machine(self) -> llvm.TargetMachine:
        return llvm.Target.from_triple(self.triple).create_target_machine(
            self.cpu, self.features, codemodel="jitdefault", jit=True
        )


@cache
def host() -> Target:
    """Whatever Numba compiles for, so that its settings, such as NUMBA_CPU_NAME, hold for us."""
    return Target(*cpu_target.target_context.codegen().magic_tuple())


def machine_code(source: str, target: Target) -> bytes:
    machine = target.machine()
    module = llvm.parse_assembly(source)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    options = llvm.create_pipeline_tuning_options(speed_level=2)
    options.loop_vectorization = options.loop_unrolling = True
    options.slp_vectorization = False  # shuffles lengthen the chain that runs from step to step
    passes = llvm.create_pass_builder(machine, options)
    passes.getModulePassManager().run(module, passes)
    return machine.emit_object(module)


def cached_machine_code(source: str, target: Target) -> bytes:
    """The cache is keyed by the code itself, so it cannot go stale. Trouble with it costs time."""
    recipe = [source, *target, llvmlite.__version__, Path(__file__).read_text(encoding="utf-8")]
    key = hashlib.sha256("\0".join(recipe).encode()).hexdigest()
    path = Path(pytensor.config.base_compiledir) / "pymc_probnum" / f"{key}.o"
    with suppress(OSError):
        checksum, _, code = path.read_bytes().partition(b"\n")
        if checksum == _checksum(code):
            return code
    code = machine_code(source, target)
    with suppress(OSError):
        _write_whole(path, _checksum(code) + b"\n" + code)
    return code


def _checksum(code: bytes) -> bytes:
    return hashlib.sha256(code).hexdigest().encode()


def _write_whole(path: Path, data: bytes) -> None:
    """Other processes see all of the file or none. The umask says which other users may read it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(f".{uuid.uuid4().hex}")
    try:
        draft.write_bytes(data)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


@global_compiler_lock
def load(module: Module, given: Any = None) -> dict[str, int]:
    """The addresses of the module's exported routines. `given` is for its `Late` externals."""
    code = cached_machine_code(str(module), host())
    externals = {
        name: thing.make(given) if isinstance(thing, Late) else thing
        for name, thing in module.externals.items()
    }
    for name, thing in externals.items():
        llvm.add_symbol(name, thing.ctypes.data if isinstance(thing, np.ndarray) else thing.address)
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), host().machine())
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    _LOADED.append((engine, externals))
    exported = (routine.name for routine in module.routines if not routine.linkage)
    return {name: engine.get_function_address(name) for name in exported}
