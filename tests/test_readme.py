"""The README's example, from a wheel that is built here and unpacked elsewhere."""

import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

sys.path.append(str(Path(__file__).parent / "stores"))

from store_servers import reserved_port

import pgsdk

ROOT = Path(__file__).parents[1]


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    assert pgsdk.ProcessGroup  # Builds the core. The wheel's sources must give the same key.
    folder = tmp_path_factory.mktemp("wheel")
    leave_out = shutil.ignore_patterns(".*", "build", "*.egg-info", "__pycache__")
    source = shutil.copytree(ROOT, folder / "source", symlinks=True, ignore=leave_out)
    command = [sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, source]
    subprocess.run(command, check=True, capture_output=True, timeout=120)
    (wheel,) = folder.glob("*.whl")
    zipfile.ZipFile(wheel).extractall(folder / "site")
    return folder / "site"


def test_the_wheel_has_every_module_and_source(installed):
    def files(root):
        wanted = (".py", ".pyi", ".typed", ".h", ".cpp")
        found = (Path(d, name) for d, _, names in os.walk(root, followlinks=True) for name in names)
        return {p.relative_to(root) for p in found if p.suffix in wanted}

    sources = {"csrc" / path for path in files(ROOT / "csrc") if "tests" not in path.parts}
    assert files(installed / "pgsdk") == files(ROOT / "pgsdk") | sources


def test_the_example_prints_what_it_says(installed):
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    (expected,) = re.findall(r"print\(grad\)  # (.*)", code)
    assert len(code.splitlines()) == 10
    with reserved_port() as port:
        code = code.replace("29500", str(port)) + "print(pgsdk.__file__)"
        ranks = [
            subprocess.Popen(
                [sys.executable, "-c", code],
                cwd=installed,
                env=os.environ | {"RANK": rank},
                stdout=subprocess.PIPE,
                text=True,
            )
            for rank in "01"
        ]
        try:
            outputs = [rank.communicate(timeout=120)[0] for rank in ranks]
        finally:
            for rank in ranks:
                rank.kill()
    assert [rank.returncode for rank in ranks] == [0, 0]
    assert outputs == [f"{expected}\n{installed}/pgsdk/__init__.py\n"] * 2
