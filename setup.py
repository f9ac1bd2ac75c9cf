"""What pyproject.toml cannot say: where the packages are, and the build at install."""

import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

from setuptools import Distribution, find_packages, setup
from setuptools.command.build_py import build_py

# An isolated build, the default of pip and uv, sees none of these. The core is then built on
# first use, against the torch that is there by then.
BUILDS_CORE = os.environ.get("PGSDK_BUILD_AT_INSTALL", "").strip() != "0" and all(
    importlib.util.find_spec(name) for name in ("torch", "ninja", "pybind11")
)


class BuildPackage(build_py):
    def run(self) -> None:
        # setuptools keeps what an earlier build copied, sources that are since deleted included.
        shutil.rmtree(Path(self.build_lib, "pgsdk"), ignore_errors=True)
        super().run()
        if BUILDS_CORE and not self.editable_mode:
            command = [sys.executable, "-B", "-m", "pgsdk", "build", "--into-package"]
            if subprocess.run(command, cwd=self.build_lib).returncode != 0:
                self.warn("the core was not built. pgsdk will try again on first use.")


class Package(Distribution):
    def has_ext_modules(self) -> bool:
        return BUILDS_CORE


sources = {path.parent for path in Path("csrc").rglob("*.h") if "tests" not in path.parts}
setup(
    packages=[
        *find_packages(include=["pgsdk", "pgsdk.*"], exclude=["pgsdk.stores"]),
        "_pgsdk_hooks",
        "pgsdk.stores",
        *sorted(".".join(["pgsdk", *folder.parts]) for folder in sources),
    ],
    package_dir={
        "_pgsdk_hooks": "_pgsdk_hooks",
        "pgsdk": "pgsdk",
        "pgsdk.csrc": "csrc",
        "pgsdk.stores": "stores",
    },
    package_data={"": ["py.typed", "*.pyi", "*.h", "*.cpp"]},
    cmdclass={"build_py": BuildPackage},
    distclass=Package,
)
