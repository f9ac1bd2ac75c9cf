"""What the tests of installing share: a clean copy of the project, and the README's quickstart."""

import os
import re
import shutil
import subprocess
from pathlib import Path

from support import ROOT
from support.store_servers import reserved_port


def copy_project(target):
    leave_out = shutil.ignore_patterns(".*", "build", "*.egg-info", "__pycache__", "_prebuilt")
    return shutil.copytree(ROOT, target, symlinks=True, ignore=leave_out)


def environment(**changes):
    """This process's, but with no way to the checkout. None takes a variable out."""
    merged = os.environ | {"PYTHONPATH": None, "VIRTUAL_ENV": None} | changes
    return {name: str(value) for name, value in merged.items() if value is not None}


def run(*command, cwd="/", check=True, **changes):
    done = subprocess.run(
        command, cwd=cwd, env=environment(**changes), capture_output=True, text=True, timeout=900
    )
    assert done.returncode == 0 or not check, done.stdout + done.stderr
    return done


def run_ranks(python, code, size, **changes):
    """Each rank's output and error output. Port 29500 in `code` stands for a free one."""
    with reserved_port() as port:
        ranks = [
            subprocess.Popen(
                [python, "-c", code.replace("29500", str(port))],
                cwd="/",
                env=environment(RANK=rank, **changes),
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                text=True,
            )
            for rank in range(size)
        ]
        try:
            outputs = [rank.communicate(timeout=900) for rank in ranks]
        finally:
            for rank in ranks:
                rank.kill()
    assert [rank.returncode for rank in ranks] == [0] * size, outputs
    return outputs


def check_quickstart(venv, **changes):
    """It prints what it says, with the pgsdk in `venv` and a core that is built already."""
    code = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[0]
    (expected,) = re.findall(r"print\(.*\)  # (.*)", code)
    code += "print(pgsdk.__file__)"
    for output, errors in run_ranks(venv / "bin/python", code, 2, **changes):
        result, location = output.splitlines()
        assert result == expected and Path(location).is_relative_to(venv)
        assert "building its core" not in errors
