"""Tables that line up in a terminal and can be pasted into the manual."""

from collections.abc import Mapping


class Markdown:
    """Prints its heading when made. A column with a positive width is aligned to the right."""

    def __init__(self, widths: Mapping[str, int]) -> None:
        self._columns = [(max(len(title), abs(n)), n > 0) for title, n in widths.items()]
        print()
        self.add(*widths)
        self.add(*("-" * (width - 1) + (":" if right else "-") for width, right in self._columns))

    def add(self, *cells: object) -> None:
        padded = (
            str(cell).rjust(width) if right else str(cell).ljust(width)
            for cell, (width, right) in zip(cells, self._columns, strict=True)
        )
        print(f"| {' | '.join(padded)} |", flush=True)


def number(value: float) -> str:
    return f"{value:,.{2 if value < 10 else 1 if value < 100 else 0}f}"


def times(ratio: float) -> str:
    return f"{number(ratio)}×"
