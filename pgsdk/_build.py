"""Builds the C++ extension against the installed torch, once for each version of either."""

import fcntl
import hashlib
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import time
from collections.abc import Iterable
from pathlib import Path

import torch

from pgsdk._common.errors import Error

MODULE_NAME = "_pgsdk_native"
_BUILDS_KEPT = 4
_PROGRESS_SECONDS = 0.5
# Parsing headers costs more than most files do, so each of these folders is compiled as one unit,
# at its level. A second unit with torch's headers would add a fifth to the build's CPU time.
_UNITS = {"torch": "-O2", "core": "-O3"}
_OLDEST_GCC, _OLDEST_CLANG = 11, 14
_PACKAGE = Path(__file__).resolve().parent
_PREBUILT = _PACKAGE / "_prebuilt"
_CACHE_ADVICE = "Set PGSDK_CACHE_DIR to a folder that can be written."


def built_extension() -> Path:
    """The extension's path, after building it if neither the package nor the cache has it."""
    sources = _read_sources()
    if found := _find(sources):
        return found
    target = cache_root().joinpath(*_key(sources))
    try:
        _build(sources, target)
    except OSError as error:
        raise Error(f"pgsdk cannot write its build cache: {error}. {_CACHE_ADVICE}") from None
    return target


def find_extension() -> Path | None:
    """The extension's path, if it is built already."""
    return _find(_read_sources())


def copy_into_package() -> Path:
    """Puts the extension where every user of this install finds it, with no cache or compiler."""
    built, target = built_extension(), _PREBUILT.joinpath(*_key(_read_sources()))
    if built == target:
        return target
    partial = target.with_suffix(f".{os.getpid()}")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(built, partial)
        partial.replace(target)
    except OSError as error:
        raise Error(f"pgsdk cannot write to its own folder: {error}.") from None
    return target


def cache_root() -> Path:
    if chosen := os.environ.get("PGSDK_CACHE_DIR", "").strip():
        folder = os.path.expanduser(chosen)
    else:
        base = os.environ.get("XDG_CACHE_HOME", "").strip() or "~/.cache"
        folder = os.path.join(os.path.expanduser(base), "pgsdk")
    if folder.startswith("~"):
        raise Error(f"pgsdk finds no home folder for its build cache. {_CACHE_ADVICE}")
    return Path(folder).absolute()


def _key(sources: dict[str, str]) -> tuple[str, str]:
    """A build's folder and file."""
    texts = (f"{name}:{text}" for name, text in sources.items())
    return _digest(*_toolchain()), f"{_digest(*texts)}.so"


def _find(sources: dict[str, str]) -> Path | None:
    key = _key(sources)
    if os.access(prebuilt := _PREBUILT.joinpath(*key), os.R_OK):
        return prebuilt
    cached = cache_root().joinpath(*key)
    return cached if os.access(cached, os.R_OK) else None


def _build(sources: dict[str, str], target: Path) -> None:
    folder = target.parent
    folder.mkdir(parents=True, exist_ok=True)
    # The kernel drops the lock with its holders, so a killed build never blocks the next.
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        try:
            if target.exists():
                return
            _compile(sources, folder / "work", lock.fileno()).replace(target)
            for old in sorted(folder.glob("*.so"), key=os.path.getmtime)[:-_BUILDS_KEPT]:
                old.unlink()
        finally:
            fcntl.flock(lock, fcntl.LOCK_UN)  # A compiler's daemon may have kept the descriptor.


def _digest(*parts: str) -> str:
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()[:16]


def source_root() -> Path:
    """`csrc`, which is inside an installed package and beside a checkout's."""
    return _PACKAGE / "csrc" if (_PACKAGE / "csrc").is_dir() else _PACKAGE.parent / "csrc"


def _read_sources() -> dict[str, str]:
    root = source_root()
    names = sorted(p.relative_to(root) for p in root.rglob("*") if p.suffix in (".h", ".cpp"))
    return {str(n): (root / n).read_text(encoding="utf-8") for n in names if "tests" not in n.parts}


def _toolchain() -> list[str]:
    return [
        torch.__version__,
        torch.version.git_version,
        sysconfig.get_config_var("SOABI"),
        platform.machine(),
        *platform.libc_ver(),
        *compile_flags(),
        repr(_UNITS),
    ]


def _words_of(variable: str) -> list[str]:
    try:
        return shlex.split(os.environ.get(variable, ""))
    except ValueError as error:
        raise Error(f"{variable} cannot be split into words: {error}.") from None


def compile_flags() -> list[str]:
    return [
        "-std=c++20",
        "-DNDEBUG",
        "-fPIC",
        "-fvisibility=hidden",
        "-fno-plt",
        # Fused multiply-adds would make results depend on the instruction set.
        "-ffp-contract=off",
        "-fno-trapping-math",
        f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
        *_words_of("PGSDK_CXXFLAGS"),
    ]


def include_flags() -> list[str]:
    import pybind11

    bundled = Path(torch.__file__).parent / "include"
    if not (bundled / "c10").exists():  # conda's torch keeps its headers with the environment's.
        bundled = Path(sys.base_prefix) / "include"
    # torch's own pybind11 must win, as PyPI's may have another ABI.
    folders = [bundled, bundled / "torch/csrc/api/include", pybind11.get_include()]
    return [f"-isystem{folder}" for folder in (*folders, sysconfig.get_path("include"))]


def find_compiler() -> list[str]:
    chosen = _words_of("CXX")
    for command in [chosen] if chosen else [["c++"], ["g++"], ["clang++"]]:
        if shutil.which(command[0]):
            _refuse_if_too_old(command)
            return command
    raise Error(
        f"pgsdk needs a C++20 compiler to build its core, and found no {(chosen or ['c++'])[0]}. "
        "Install one (on Debian or Ubuntu: apt-get install g++), or set CXX."
    )


def _refuse_if_too_old(compiler: list[str]) -> None:
    """Spares the user pages of errors. A compiler that names no version is left to try."""
    list_macros = ["-dM", "-E", "-xc++", "-include", "cstddef", os.devnull]
    try:
        command = [*compiler, *_words_of("PGSDK_CXXFLAGS"), *list_macros]
        output = subprocess.run(command, capture_output=True, text=True, errors="replace").stdout
    except OSError as error:
        raise Error(f"pgsdk cannot run the compiler {shlex.join(compiler)}: {error}.") from None
    macros = {name: int(value) for name, value in re.findall(r"#define (\w+) (\d+)\n", output)}
    # Clang also claims to be GCC 4, and takes its C++ library from a GCC that is installed.
    if "__clang_major__" in macros:
        needs = [
            ("__clang_major__", _OLDEST_CLANG, "is Clang"),
            ("_GLIBCXX_RELEASE", _OLDEST_GCC, "uses the C++ library of GCC"),
        ]
    else:
        needs = [("__GNUC__", _OLDEST_GCC, "is GCC")]
    for macro, oldest, what in needs:
        if macros.get(macro, oldest) < oldest:
            raise Error(
                f"pgsdk needs at least GCC {_OLDEST_GCC} or Clang {_OLDEST_CLANG} to build its "
                f"core, but {shlex.join(compiler)} {what} {macros[macro]}: install a newer one, "
                "and set CXX to it."
            )


def _ninja_file() -> str:
    libraries = Path(torch.__file__).parent / "lib"
    compiler = find_compiler()
    flags = [*compile_flags(), "-iquote.", *include_flags()]
    link_flags = ["-shared", f"-L{libraries}", "-lc10", "-ltorch_cpu", "-ltorch_python"]

    def words(command: list[str]) -> str:
        return shlex.join(command).replace("$", "$$")

    lines = [
        "rule compile",
        f"  command = {words(compiler)} $level {words(flags)} -MMD -MF $out.d -c $in -o $out",
        "  depfile = $out.d",
        "rule link",
        f"  command = {words(compiler)} $in {words(link_flags)} -o $out",
        *(f"build {unit}.o: compile {unit}.cpp\n  level = {o}" for unit, o in _UNITS.items()),
        f"build extension.so: link {' '.join(f'{unit}.o' for unit in _UNITS)}",
    ]
    return "\n".join(lines) + "\n"


def _units(names: Iterable[str]) -> dict[str, str]:
    sources = [name for name in names if name.endswith(".cpp")]
    return {
        f"{unit}.cpp": "".join(f'#include "{n}"\n' for n in sources if n.startswith(f"{unit}/"))
        for unit in _UNITS
    }


def _compile(sources: dict[str, str], work: Path, lock: int) -> Path:
    import ninja

    if not (Path(sysconfig.get_path("include")) / "Python.h").exists():
        raise Error("pgsdk needs Python's headers. On Debian or Ubuntu, install python3-dev.")
    for name, text in {**sources, **_units(sources), "build.ninja": _ninja_file()}.items():
        path = work / name
        # Unchanged files keep their times, so that ninja compiles only what it must.
        if not path.exists() or path.read_bytes() != text.encode():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(text.encode())
    program = shutil.which("ninja", path=ninja.BIN_DIR) or "ninja"
    print(
        f"pgsdk: building its core for torch {torch.__version__}; "
        "this happens once, and takes about a minute.",
        file=sys.stderr,
        flush=True,
    )
    started = time.monotonic()
    # ninja holds the lock too: if this process is killed, the next must not build beside it.
    with subprocess.Popen(
        [program, "-C", work], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, pass_fds=[lock]
    ) as build:
        try:
            while True:
                try:
                    output, _ = build.communicate(timeout=_PROGRESS_SECONDS)
                    break
                except subprocess.TimeoutExpired as running:
                    _show(_progress(running.output or b"", time.monotonic() - started))
        finally:
            build.terminate()
            _show("")
    if build.returncode != 0:
        raise Error(f"pgsdk could not build its core.\n{output.decode(errors='replace')[-6000:]}")
    return work / "extension.so"


def _progress(output: bytes, seconds: float) -> str:
    """One line that says what ninja is still doing. It prints each command once that has ended."""
    left = [unit for unit in _UNITS if f" -o {unit}.o".encode() not in output]
    doing = f"compiling {' and '.join(f'csrc/{unit}' for unit in left)}" if left else "linking"
    return f"[{len(_UNITS) - len(left)}/{len(_UNITS) + 1}] {seconds:.0f} s, {doing}"


def _show(line: str) -> None:
    """Replaces the terminal's last line. A log file gets nothing."""
    if sys.stderr.isatty():
        print(f"\r\x1b[K{line}", end="", file=sys.stderr, flush=True)
