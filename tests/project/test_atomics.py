"""The manual argues for each memory order that is weaker than sequential."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
WEAK = re.compile(r"memory_order(_|::)(relaxed|consume|acquire|release|acq_rel)")


def test_the_manual_covers_exactly_the_files_with_a_weak_memory_order():
    sources = (path for path in (ROOT / "csrc").rglob("*") if path.suffix in (".h", ".cpp"))
    weak = {
        str(path.relative_to(ROOT / "csrc"))
        for path in sources
        if path.parent.name != "tests" and WEAK.search(path.read_text())
    }
    assert weak == set(re.findall(r"`(\S+\.(?:h|cpp))`", (ROOT / "docs/atomics.md").read_text()))
