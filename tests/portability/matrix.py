"""Other compilers, Pythons, C libraries and processors, and a container: `make test-portability`.

Each build costs minutes, so an entry tries a compiler and a Python at once.
"""

import json
import platform
import re

import pytest
import sandboxes
from environments import Toolchain, clang, gcc, python, run
from support import ROOT

from pgsdk import _build

pytestmark = [
    pytest.mark.timeout(3600),
    pytest.mark.skipif(platform.machine() != "x86_64", reason="its toolchains run on x86-64"),
]

# The oldest that torch's wheels support.
GLIBC_2_28 = "sysroot_linux-64=2.28"
# Debian 12 has this pair.
CLANG_14 = clang(14, f"gxx_impl_linux-64=12.2 {GLIBC_2_28}")
GCC_11 = gcc(11, GLIBC_2_28)
AARCH64 = Toolchain("aarch64", "gxx_impl_linux-aarch64=14 qemu-execve-aarch64", machine="aarch64")

# Its torch is PyPI's, with gigabytes of CUDA, to have that wheel on the oldest C library.
PYTHON_3_10 = python("3.10", pip="torch==2.13.0")
PYTHON_3_11 = python("3.11", "pytorch=2.13=cpu*")
PYTHON_3_12 = python("3.12", "pytorch=2.13=cpu*")
PYTHON_3_13 = python("3.13", "pytorch=2.14=cpu*")

# These depend on the interpreter: its frames, reference counts, stacks, asyncio and signatures.
INTERPRETER_TESTS = [
    "tests/join/test_join.py",
    "tests/torch_compat/test_scope.py",
    "tests/stores/test_store_lifetime.py",
    "tests/operations/test_manifests.py",
    "tests/cli/test_inspect.py",
    "tests/group/test_exit.py",
    "tests/operations/test_cancel.py",
    "tests/operations/test_work.py",
    "tests/project/test_stubs.py",
]


def check_core(toolchain, inside=(), *, can_fetch=True, **variables):
    libraries = toolchain.library_folder()
    command = *inside, toolchain.core_tests()
    output = run(*command, LD_LIBRARY_PATH=libraries, **variables).stdout
    reasons = set(re.findall("^skipped .*?: (.*)", output, re.MULTILINE))
    assert reasons == (set() if can_fetch else {"process_vm_readv is refused here"})
    print("core:", output.splitlines()[-1])


def run_python(toolchain, interpreter, *arguments, inside=(), check=True, **variables):
    """The extension is built by `toolchain`, and kept with it unless `variables` say otherwise."""
    defaults = {"PGSDK_CACHE_DIR": toolchain.fetch() / "extension", "PYTHONPATH": ROOT / "tests"}
    command = *inside, interpreter.fetch() / "bin/python", *arguments
    return run(*command, check=check, CXX=toolchain.compiler(), **(defaults | variables))


def check_two_ranks(toolchain, interpreter, **settings):
    """Gives what the ranks found their system to be."""
    output = run_python(toolchain, interpreter, "tests/portability/two_ranks.py", **settings).stdout
    print("two ranks:", output)
    found = json.loads(output.splitlines()[-1])
    assert found["python"].startswith(f"{interpreter.name.removeprefix('python-')}.")
    family, version = toolchain.name.split("-")
    assert any(re.match(rf"(?i){family}.* {version}\.", each) for each in found["compilers"])
    return found


def check_interpreter(toolchain, interpreter, **settings):
    pytest_command = (
        "-m",
        "pytest",
        "--quiet",
        "--tb=short",
        "-p",
        "no:cacheprovider",
        *INTERPRETER_TESTS,
    )
    print("pytest:", run_python(toolchain, interpreter, *pytest_command, **settings).stdout)


def test_gcc_11_and_python_3_10_on_glibc_2_28():
    inside = sandboxes.old_system(GCC_11)
    check_core(GCC_11, inside)
    assert check_two_ranks(GCC_11, PYTHON_3_10, inside=inside)["glibc"] == "2.28"
    check_interpreter(GCC_11, PYTHON_3_10, inside=inside)


def test_gcc_13_and_python_3_12():
    check_core(gcc(13))
    check_two_ranks(gcc(13), PYTHON_3_12)


def test_gcc_12_and_python_3_11_in_a_container(tmp_path):
    with sandboxes.container(tmp_path) as (inside, times_throttled):
        check_core(gcc(12), inside, can_fetch=False)
        build = gcc(12), PYTHON_3_11, "-m", "pgsdk", "build"
        at_home = run_python(*build, inside=inside, check=False, PGSDK_CACHE_DIR="")
        assert at_home.returncode == 1
        assert re.fullmatch(r".*Read-only file system.*Set PGSDK_CACHE_DIR.*\n", at_home.stdout)
        # Each command has a new /tmp, so this one always makes the first build.
        found = check_two_ranks(gcc(12), PYTHON_3_11, inside=inside, PGSDK_CACHE_DIR="/tmp/cache")
        assert times_throttled() > 0
    restrictions = {
        "user": sandboxes.USER,
        "capabilities": 0,
        "writing at home": "EROFS",
        "process_vm_readv": "EPERM",
        "shm bytes": sandboxes.SHM_BYTES,
        "quota": sandboxes.QUOTA_CORES,
    }
    assert {name: found[name] for name in restrictions} == restrictions


def test_gcc_14_and_python_3_13():
    check_core(gcc(14))
    check_two_ranks(gcc(14), PYTHON_3_13)
    check_interpreter(gcc(14), PYTHON_3_13)


def test_clang_14_and_python_3_13():
    check_core(CLANG_14)
    check_two_ranks(CLANG_14, PYTHON_3_13)


def test_clang_23_and_python_3_12():
    check_core(clang(23))
    check_two_ranks(clang(23), PYTHON_3_12)


def test_the_core_on_arm():
    qemu = AARCH64.fetch() / "bin/qemu-execve-aarch64", "-L", AARCH64.sysroot()
    # Emulation is ten times slower.
    check_core(AARCH64, qemu, can_fetch=False, PGSDK_TEST_SCALE=0.2)
    # The kernels get every seed, and must be those for NEON.
    kernels = AARCH64.core_tests()
    run(*qemu, kernels, LD_LIBRARY_PATH=AARCH64.library_folder(), PGSDK_TEST_FILTER="each_dtype")
    reducer = kernels.parent.joinpath("reducer.s").read_text()
    assert re.search(r"\sfadd\sv\d+\.4s", reducer) and re.search(r"\sfadd\sv\d+\.2d", reducer)


def test_gcc_10_is_refused_in_one_sentence():
    done = run_python(gcc(10), PYTHON_3_12, "-m", "pgsdk", "build", check=False)
    assert done.returncode == 1
    assert re.fullmatch(r".*needs at least GCC 11 or Clang 14 .* is GCC 10: [^.]*\.\n", done.stdout)


def test_the_sources_parse_with_the_strictest_toolchain(tmp_path):
    """CI runs this one, which takes seconds and finds most of what the others would."""
    flags = [*_build.compile_flags(), f"-iquote{_build.source_root()}", *_build.include_flags()]
    (tmp_path / "all.cpp").write_text("".join(_build._units(_build._read_sources()).values()))
    run(CLANG_14.compiler(), *flags, "-fsyntax-only", tmp_path / "all.cpp")
