"""Builds the module with ninja, against the headers of the installed pgsdk."""

import os
import shlex
import subprocess
import sys
import sysconfig
from pathlib import Path

import pybind11
from setuptools import Extension, setup  # type: ignore[import-untyped]
from setuptools.command.build_ext import build_ext  # type: ignore[import-untyped]

import pgsdk


def escaped(text: object) -> str:
    return str(text).replace("$", "$$")


class BuildWithNinja(build_ext):  # type: ignore[misc]
    def build_extension(self, ext: Extension) -> None:
        folders = [pgsdk.get_include(), pybind11.get_include(), sysconfig.get_path("include")]
        variables = {
            "cxx": os.environ.get("CXX", "c++"),
            "includes": shlex.join(f"-I{folder}" for folder in folders),
            "source": Path(ext.sources[0]).resolve(),
            "module": Path(self.get_ext_fullpath(ext.name)).resolve(),
        }
        script = Path(self.build_temp, "main.ninja")
        script.parent.mkdir(parents=True, exist_ok=True)
        lines = [f"{name} = {escaped(value)}" for name, value in variables.items()]
        lines += [f"builddir = {escaped(self.build_temp)}", "include build.ninja", ""]
        script.write_text("\n".join(lines))
        subprocess.run([sys.executable, "-m", "ninja", "-f", script], check=True)


setup(
    ext_modules=[Extension("pgsdk_sockets", ["sockets.cpp"])],
    cmdclass={"build_ext": BuildWithNinja},
    py_modules=[],
)
