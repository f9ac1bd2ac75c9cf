"""Compiles the toy device, once for each version of its sources and of torch."""

import fcntl
import hashlib
import subprocess
import sys
from pathlib import Path

import torch

from pgsdk import _build

HERE = Path(__file__).parent


def built():
    sources = sorted([*HERE.glob("*.cpp"), *HERE.glob("*.h")])
    key = repr([torch.__version__, sys.version, *map(Path.read_text, sources)])
    target = _build.cache_root() / "toy" / f"{hashlib.sha256(key.encode()).hexdigest()[:16]}.so"
    target.parent.mkdir(parents=True, exist_ok=True)
    with target.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not target.exists():
            flags = [*_build.compile_flags(), *_build.include_flags(), "-O0", "-shared"]
            links = [f"-L{Path(torch.__file__).parent / 'lib'}", "-lc10", "-ltorch_cpu"]
            partial = target.with_suffix(".partial")
            command = [*_build.find_compiler(), *flags, HERE / "module.cpp", *links]
            subprocess.run([*command, "-ltorch_python", "-o", partial], check=True, timeout=1200)
            partial.replace(target)
    return target
