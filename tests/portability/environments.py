"""Compilers and Pythons from conda-forge. Each is fetched once, and kept with what it builds."""

import contextlib
import fcntl
import os
import shutil
import signal
import subprocess
from dataclasses import dataclass

import pytest
from support import ROOT

FOLDER = ROOT / "build/portability"


def run(*command, check=True, **variables):
    """Gives all that it prints. No setting of pgsdk's or Python's reaches it from outside."""
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("PGSDK_", "PYTHON"))}
    with subprocess.Popen(
        [str(word) for word in command],
        cwd=ROOT,
        env=inherited | {name: str(value) for name, value in variables.items()},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            output, _ = process.communicate()
        except BaseException:  # The test's time is up, or it was interrupted.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            raise
    if check and process.returncode != 0:
        pytest.fail(f"{' '.join(process.args)}\n{output}", pytrace=False)
    return subprocess.CompletedProcess(process.args, process.returncode, output)


@dataclass(frozen=True)
class Environment:
    name: str
    conda: str
    pip: str = ""

    def fetch(self):
        """Its folder, which is made anew whenever its packages are changed."""
        if not shutil.which("micromamba"):
            pytest.fail("micromamba must be on PATH, to fetch from conda-forge.", pytrace=False)
        prefix = FOLDER / self.name
        stamp, packages = prefix / "fetched", f"{prefix}\n{self.conda}\n{self.pip}\n"
        FOLDER.mkdir(parents=True, exist_ok=True)
        with (FOLDER / f"{self.name}.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if stamp.exists() and stamp.read_text() == packages:
                return prefix
            shutil.rmtree(prefix, ignore_errors=True)
            create = ["micromamba", "create", "--yes", "--prefix", prefix, "--override-channels"]
            run(*create, "--channel", "conda-forge", *self.conda.split())
            if self.pip:
                run(prefix / "bin/python", "-m", "pip", "install", *self.pip.split())
            stamp.write_text(packages)
        return prefix


@dataclass(frozen=True)
class Toolchain(Environment):
    machine: str = "x86_64"

    @property
    def target(self):
        return f"{self.machine}-conda-linux-gnu"

    def compiler(self):
        return self.fetch() / "bin" / ("clang++" if "clang" in self.name else f"{self.target}-g++")

    def sysroot(self):
        return self.fetch() / self.target / "sysroot"

    def library_folder(self):
        """Where its libstdc++ is, which may be newer than this machine's."""
        asked = run(self.compiler(), "-print-file-name=libstdc++.so.6")
        return os.path.dirname(asked.stdout.strip())

    def core_tests(self):
        """Builds them, as far as the sources have changed, and gives their program."""
        out, objdump = self.fetch() / "core-tests", self.fetch() / f"bin/{self.target}-objdump"
        settings = f"OUT={out}", f"CXX={self.compiler()}", f"OBJDUMP={objdump}"
        jobs = len(os.sched_getaffinity(0))
        run("make", f"-j{jobs}", "-C", "csrc/core/tests", "build", *settings, MAKEFLAGS="")
        return out / "plain/run"


def gcc(version, packages=""):
    return Toolchain(f"gcc-{version}", f"gxx_impl_linux-64={version} {packages}")


def clang(version, packages=""):
    return Toolchain(f"clang-{version}", f"clangxx={version} {packages}")


def python(version, conda="", pip=""):
    """It has this checkout installed, with its entry points."""
    tests = "numpy pytest pytest-timeout"
    return Environment(
        f"python-{version}", f"python={version} pip libstdcxx {conda}", f"{pip} {tests} -e ."
    )
