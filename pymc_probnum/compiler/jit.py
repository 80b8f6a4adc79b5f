"""Turns a module into machine code, cached on disk."""

import hashlib
import os
import tempfile
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite
import llvmlite.binding as llvm
import numpy as np
import pytensor
from numba.core.compiler_lock import global_compiler_lock

from .ir import Module

# Other compiled code holds bare addresses of these, so they stay for the life of the process.
_LOADED: list[Any] = []


@cache
def _processor() -> dict[str, str]:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return {"cpu": llvm.get_host_cpu_name(), "features": llvm.get_host_cpu_features().flatten()}


def _target_machine() -> llvm.TargetMachine:
    processor = _processor()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    return target.create_target_machine(**processor, codemodel="jitdefault", jit=True)


def _machine_code(source: str) -> bytes:
    machine = _target_machine()
    module = llvm.parse_assembly(source)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    options = llvm.create_pipeline_tuning_options(speed_level=2)
    options.loop_vectorization = options.loop_unrolling = True
    options.slp_vectorization = False  # shuffles lengthen the chain that runs from step to step
    passes = llvm.create_pass_builder(machine, options)
    passes.getModulePassManager().run(module, passes)
    return machine.emit_object(module)


def _cached_machine_code(source: str) -> bytes:
    """The cache is keyed by the code itself, so it cannot go stale."""
    recipe = [source, llvmlite.__version__, repr(_processor()), Path(__file__).read_text()]
    key = hashlib.sha256("\0".join(recipe).encode()).hexdigest()
    path = Path(pytensor.config.base_compiledir) / "pymc_probnum" / f"{key}.o"
    if path.exists():
        checksum, code = (stored := path.read_bytes())[:32], stored[32:]
        if hashlib.sha256(code).digest() == checksum:
            return code
    code = _machine_code(source)
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as draft:
        draft.write(hashlib.sha256(code).digest() + code)
    os.replace(draft.name, path)  # other processes see the whole file or none
    return code


@global_compiler_lock
def load(module: Module) -> dict[str, int]:
    """The addresses of the module's exported routines."""
    code = _cached_machine_code(str(module))
    for name, thing in module.externals.items():
        llvm.add_symbol(name, thing.ctypes.data if isinstance(thing, np.ndarray) else thing.address)
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _target_machine())
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    _LOADED.append((engine, module.externals))
    exported = (routine.name for routine in module.routines if not routine.linkage)
    return {name: engine.get_function_address(name) for name in exported}
