"""Builds the C++ extension against the installed torch, once for each version of either."""

import fcntl
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import torch

from pgsdk._errors import Error

MODULE_NAME = "_pgsdk_native"
_BUILDS_KEPT = 4


def built_extension() -> Path:
    """The extension's path, after building it if the cache lacks it."""
    if sys.platform != "linux":
        raise Error(f"pgsdk runs only on Linux, and this is {sys.platform}.")
    sources = _read_sources()
    folder = _cache_root() / _digest(*_toolchain())
    target = folder / f"{_digest(*(f'{name}:{text}' for name, text in sources.items()))}.so"
    if target.exists():
        return target
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = (folder / "lock").open("w")
    except OSError as error:
        raise Error(
            f"pgsdk cannot write its build cache: {error}. Set PGSDK_CACHE_DIR to a folder "
            "that can be written."
        ) from None
    # The kernel drops the lock with its holder, so a killed build never blocks the next.
    with lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not target.exists():
            print(
                f"pgsdk: building its core for torch {torch.__version__}; "
                "this happens once, and takes a minute or two.",
                file=sys.stderr,
                flush=True,
            )
            _compile(sources, folder / "work").replace(target)
            for old in sorted(folder.glob("*.so"), key=os.path.getmtime)[:-_BUILDS_KEPT]:
                old.unlink()
    return target


def _cache_root() -> Path:
    if chosen := os.environ.get("PGSDK_CACHE_DIR", "").strip():
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "pgsdk"


def _digest(*parts: str) -> str:
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()[:16]


def _read_sources() -> dict[str, str]:
    package = Path(__file__).resolve().parent
    root = package / "csrc" if (package / "csrc").is_dir() else package.parent / "csrc"
    paths = sorted(path for path in root.glob("*/*") if path.suffix in (".h", ".cpp"))
    return {str(path.relative_to(root)): path.read_text(encoding="utf-8") for path in paths}


def _toolchain() -> list[str]:
    return [
        torch.__version__,
        torch.version.git_version,
        sysconfig.get_config_var("SOABI"),
        platform.machine(),
        *platform.libc_ver(),
        *compile_flags(),
    ]


def compile_flags() -> list[str]:
    return [
        "-std=c++20",
        "-O3",
        "-DNDEBUG",
        "-fPIC",
        "-fvisibility=hidden",
        # Fused multiply-adds would make results depend on the instruction set.
        "-ffp-contract=off",
        "-fno-trapping-math",
        f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
        *shlex.split(os.environ.get("PGSDK_CXXFLAGS", "")),
    ]


def include_flags() -> list[str]:
    import pybind11

    bundled = Path(torch.__file__).parent / "include"
    # torch's own pybind11 must win, as PyPI's may have another ABI.
    folders = [bundled, bundled / "torch/csrc/api/include", pybind11.get_include()]
    return [f"-isystem{folder}" for folder in (*folders, sysconfig.get_path("include"))]


def _compiler() -> list[str]:
    chosen = shlex.split(os.environ.get("CXX", ""))
    for command in [chosen] if chosen else [["c++"], ["g++"], ["clang++"]]:
        if shutil.which(command[0]):
            return command
    raise Error(
        f"pgsdk needs a C++20 compiler to build its core, and found no {chosen or 'c++'}. "
        "Install one (on Debian or Ubuntu: apt-get install g++), or set CXX."
    )


def _ninja_file(units: list[str]) -> str:
    libraries = Path(torch.__file__).parent / "lib"
    compiler = _compiler()
    compile_command = [*compiler, *compile_flags(), "-iquote.", *include_flags()]
    link_flags = ["-shared", f"-L{libraries}", "-lc10", "-ltorch_cpu", "-ltorch_python"]

    def words(command: list[str]) -> str:
        return shlex.join(command).replace("$", "$$")

    lines = [
        "rule compile",
        f"  command = {words(compile_command)} -MMD -MF $out.d -c $in -o $out",
        "  depfile = $out.d",
        "rule link",
        f"  command = {words(compiler)} $in {words(link_flags)} -o $out",
        *(f"build {unit}.o: compile {unit}" for unit in units),
        f"build extension.so: link {' '.join(f'{unit}.o' for unit in units)}",
    ]
    return "\n".join(lines) + "\n"


def _compile(sources: dict[str, str], work: Path) -> Path:
    import ninja

    if not (Path(sysconfig.get_path("include")) / "Python.h").exists():
        raise Error("pgsdk needs Python's headers. On Debian or Ubuntu, install python3-dev.")
    units = [name for name in sources if name.endswith(".cpp")]
    # Each unit that includes torch costs half a minute, so they are compiled as one.
    bindings = "".join(f'#include "{name}"\n' for name in units if name.startswith("torch/"))
    build = _ninja_file(["bindings.cpp", *(name for name in units if name.startswith("core/"))])
    for name, text in {**sources, "bindings.cpp": bindings, "build.ninja": build}.items():
        path = work / name
        # Unchanged files keep their times, so that ninja compiles only what it must.
        if not path.exists() or path.read_bytes() != text.encode():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(text.encode())
    program = shutil.which("ninja", path=ninja.BIN_DIR) or "ninja"
    run = subprocess.run([program, "-C", work], capture_output=True, text=True, errors="replace")
    if run.returncode != 0:
        raise Error(
            "pgsdk could not build its core. It needs a C++20 compiler, such as GCC 12.\n"
            + (run.stdout + run.stderr)[-6000:]
        )
    return work / "extension.so"
