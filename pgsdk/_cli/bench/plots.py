"""Draws latency and bandwidth against size: a figure for each operation and group size."""

import importlib.util
import itertools
import tempfile
from pathlib import Path
from typing import Any

from pgsdk._cli.bench.plan import TITLES, Plan, Row, format_size
from pgsdk._common.errors import Error, UsageError

# The colours differ under any kind of colour blindness, and the markers differ in grey.
STYLES = {
    "pgsdk": ("#0072b2", "o"),
    "gloo": ("#777777", "s"),
    "openmpi": ("#d55e00", "^"),
    "mpich": ("#e69f00", "v"),
    "deepspeed": ("#009e73", "D"),
    "oneccl": ("#cc79a7", "x"),
}
# Text stays text, which keeps a file small, and the same figures give the same file.
SETTINGS: Any = {"svg.fonttype": "none", "svg.hashsalt": "pgsdk", "font.size": 9}


def prepare(folder: Path) -> None:
    """Finds what would stop `draw` before the run rather than after."""
    if importlib.util.find_spec("matplotlib") is None:
        raise UsageError("--plots: matplotlib is missing; install pgsdk's 'bench' extra")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise UsageError(f"--plots: cannot write in {str(folder)!r}: {error.strerror}") from None


def draw(plan: Plan, rows: list[Row], folder: Path) -> None:
    sized = (row for row in rows if row["bytes"])
    traits = [word for word in (plan.transport, plan.tensors) if word in ("tcp", "empty")]
    for (op, ranks), same in itertools.groupby(sized, lambda row: (row["op"], row["ranks"])):
        path = folder / f"{'-'.join([op, str(ranks), 'ranks', *traits])}.svg"
        title = ", ".join([op, plan.dtype, f"{ranks} ranks on {len(plan.cpus)} cores", *traits])
        try:
            _draw_one(sorted(same, key=lambda row: row["bytes"]), title, path)
        except OSError as error:
            raise Error(f"cannot write {str(path)!r}: {error.strerror}") from None


def _draw_one(rows: list[Row], title: str, path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    with matplotlib.rc_context(SETTINGS):
        figure = Figure(figsize=(9, 3.4), layout="constrained")
        figure.suptitle(title)
        latency, bandwidth = figure.subplots(1, 2)
        sizes = [row["bytes"] for row in rows]
        for name in rows[0]["timings"]:
            colour, marker = STYLES[name]
            micros = [row["timings"][name]["median_us"] for row in rows]
            rates = [size / time / 1000 for size, time in zip(sizes, micros, strict=True)]
            for axes, values in ((latency, micros), (bandwidth, rates)):
                (line,) = axes.plot(sizes, values, color=colour, marker=marker, markersize=4)
                line.set(label=TITLES[name], linewidth=2.2 if name == "pgsdk" else 1.2)
        latency.set(yscale="log", ylabel="Median µs (lower is better)")
        latency.yaxis.set_major_formatter("{x:,.7g}")
        bandwidth.set(ylim=(0, None), ylabel="Size over time, GB/s (higher is better)")
        bandwidth.legend(frameon=False, loc="upper left")
        for axes in (latency, bandwidth):
            axes.set_xscale("log")
            axes.set_xticks(sizes, [format_size(size).replace(" ", "\n") for size in sizes])
            axes.minorticks_off()
            axes.grid(alpha=0.25)
            axes.spines[["top", "right"]].set_visible(False)
        figure.savefig(path, metadata={"Date": None})
