import errno
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import llvmlite.binding as llvm
import pytest

from pymc_probnum.compiler import jit

SOURCE = "define i64 @answer() { ret i64 42 }"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    config = SimpleNamespace(base_compiledir=tmp_path)
    monkeypatch.setattr(jit, "pytensor", SimpleNamespace(config=config))
    return tmp_path / "pymc_probnum"


def test_each_system_and_processor_gets_its_own_code(folder):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    linux = jit.Target("x86_64-unknown-linux-gnu", "generic", "")
    others = [{"triple": "x86_64-apple-darwin"}, {"cpu": "haswell"}, {"features": "+avx"}]
    for target in [linux, *(linux._replace(**change) for change in others)] * 2:
        assert jit.cached_machine_code(SOURCE, target) == jit.machine_code(SOURCE, target)
    assert len(list(folder.iterdir())) == 4


def test_a_sound_file_is_used_and_a_damaged_one_replaced(folder, monkeypatch):
    code = jit.cached_machine_code(SOURCE, jit.host())
    (file,) = folder.iterdir()
    for damage in (b"", file.read_bytes()[:-1]):
        file.write_bytes(damage)
        assert jit.cached_machine_code(SOURCE, jit.host()) == code
    monkeypatch.setattr(jit, "machine_code", lambda *_: pytest.fail("compiled again"))
    assert jit.cached_machine_code(SOURCE, jit.host()) == code


@pytest.mark.skipif(os.name != "posix", reason="needs a umask")
def test_the_umask_decides_who_may_read(folder):
    earlier = os.umask(0o002)
    try:
        jit.cached_machine_code(SOURCE, jit.host())
    finally:
        os.umask(earlier)
    assert [file.stat().st_mode & 0o777 for file in folder.iterdir()] == [0o664]


@pytest.mark.parametrize(
    ("step", "error"),
    [
        ("read_bytes", errno.EACCES),  # another user's file
        ("mkdir", errno.EROFS),
        ("write_bytes", errno.ENOSPC),
        ("replace", errno.EACCES),  # on Windows, while another process reads it
    ],
)
def test_trouble_with_the_cache_costs_only_time(folder, monkeypatch, step, error):
    def fail(*_, **__):
        raise OSError(error, os.strerror(error))

    monkeypatch.setattr(Path, step, fail)
    for _ in range(2):
        assert jit.cached_machine_code(SOURCE, jit.host()) == jit.machine_code(SOURCE, jit.host())
    assert {file.suffix for file in folder.glob("*")} <= {".o"}


def test_numbas_choice_of_processor_holds():
    script = "from pymc_probnum.compiler import jit; print(jit.host()[1:])"
    environment = os.environ | {"NUMBA_CPU_NAME": "generic"}
    printed = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert printed.strip() == "('generic', '')"
