"""Draws latency and bandwidth against size, and speed against the number of ranks."""

import contextlib
import importlib.util
import itertools
import tempfile
from collections.abc import Iterator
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
_TRAITS = ("tcp", "empty", "prepared")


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
    """A figure for each operation and group size, and one for each operation across group sizes."""
    traits = [word for word in (plan.transport, plan.tensors, plan.calls) if word in _TRAITS]
    cores = f"on {len(plan.cpus)} cores"
    for op in dict.fromkeys(row["op"] for row in rows):
        own = sorted((r for r in rows if r["op"] == op), key=lambda r: (r["ranks"], r["bytes"]))
        groups = [list(same) for _, same in itertools.groupby(own, lambda row: row["ranks"])]
        for same in groups if op != "barrier" else ():
            ranks = same[0]["ranks"]
            title = ", ".join([op, plan.dtype, f"{ranks} ranks {cores}", *traits])
            with _figure(title, folder, [op, str(ranks), "ranks", *traits]) as figure:
                _draw_by_size(figure, same)
        if len(groups) > 1:
            title = ", ".join([op, plan.dtype, cores, *traits])
            with _figure(title, folder, [op, "by", "ranks", *traits]) as figure:
                _draw_by_ranks(figure, groups)


@contextlib.contextmanager
def _figure(title: str, folder: Path, words: list[str]) -> Iterator[Any]:
    import matplotlib
    from matplotlib.figure import Figure

    path = folder / f"{'-'.join(words)}.svg"
    with matplotlib.rc_context(SETTINGS):
        figure = Figure(figsize=(9, 3.4), layout="constrained")
        figure.suptitle(title)
        yield figure
        for axes in figure.axes:
            axes.minorticks_off()
            axes.grid(alpha=0.25)
            axes.spines[["top", "right"]].set_visible(False)
        try:
            figure.savefig(path, metadata={"Date": None})
        except OSError as error:
            raise Error(f"cannot write {str(path)!r}: {error.strerror}") from None


def _plot(axes: Any, name: str, xs: list[int], ys: list[float]) -> None:
    colour, marker = STYLES[name]
    (line,) = axes.plot(xs, ys, color=colour, marker=marker, markersize=4)
    line.set(label=TITLES[name], linewidth=2.2 if name == "pgsdk" else 1.2)


def _draw_by_size(figure: Any, rows: list[Row]) -> None:
    latency, bandwidth = figure.subplots(1, 2)
    sizes = [row["bytes"] for row in rows]
    for name in rows[0]["timings"]:
        micros = [row["timings"][name]["median_us"] for row in rows]
        _plot(latency, name, sizes, micros)
        _plot(bandwidth, name, sizes, [s / us / 1000 for s, us in zip(sizes, micros, strict=True)])
    latency.set(yscale="log", ylabel="Median µs (lower is better)")
    latency.yaxis.set_major_formatter("{x:,.7g}")
    bandwidth.set(ylim=(0, None), ylabel="Size over time, GB/s (higher is better)")
    bandwidth.legend(frameon=False, loc="upper left")
    for axes in (latency, bandwidth):
        axes.set_xscale("log")
        axes.set_xticks(sizes, [format_size(size).replace(" ", "\n") for size in sizes])


def _draw_by_ranks(figure: Any, groups: list[list[Row]]) -> None:
    """A panel for each size. It shows ratios, as only those hold from one launch to the next."""
    ranks = [same[0]["ranks"] for same in groups]
    panels = figure.subplots(1, len(groups[0]), sharey=True, squeeze=False)[0]
    for axes, rows in zip(panels, zip(*groups, strict=True), strict=True):
        for name in rows[0]["timings"]:
            _plot(axes, name, ranks, [1 / row["ratios"].get(name, 1) for row in rows])
        size = rows[0]["bytes"]
        axes.set(
            xscale="log", yscale="log", xlabel="Ranks", title=format_size(size) if size else ""
        )
        axes.set_xticks(ranks, list(map(str, ranks)))
        axes.yaxis.set_major_formatter("{x:g}")
    panels[0].set_ylabel("Speed, where pgsdk's is 1")
    panels[-1].legend(frameon=False)
