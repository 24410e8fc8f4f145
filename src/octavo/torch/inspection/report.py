"""Measurements by layer and recipe, as a table, JSON and a plot."""

import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from octavo import drafts

if TYPE_CHECKING:
    from rich.table import Table

Item = TypeVar("Item")
_SHARES = ("underflow", "saturation")
# Past this many layers, a plot has no room for their names.
_NAMED_LAYERS = 120
_NAME_LENGTH = 60


@dataclass(frozen=True)
class Measurement:
    """One layer under one recipe. What was not measured is absent, and what met a NaN or an infinity is NaN.

    Attributes:
        error: the relative error of "y", "dx" and "dw"; or for a checkpoint, of "weight".
        underflow: the share of the nonzero values of "x", "weight" and "dy" that become zero.
        saturation: the share of them that lie past their block's range. Both shares are the worse of the two axes',
            after any Hadamard transform and with rounding to nearest.
    """

    layer: str
    recipe: str
    error: dict[str, float]
    underflow: dict[str, float]
    saturation: dict[str, float]


@dataclass(frozen=True, repr=False)
class Report:
    """The `rows` of an inspection, in the layers' order, and why each of the `skipped` layers has none."""

    rows: list[Measurement]
    skipped: dict[str, str] = field(default_factory=dict)

    def worst(self, recipe: str, count: int = 1) -> list[Measurement]:
        """Return the recipe's rows with the largest errors, worst first."""
        rows = [row for row in self.rows if row.recipe == recipe]
        if not rows:
            raise ValueError(f"recipe must be one of {self._recipes()}, got {recipe!r}")
        return sorted(rows, key=lambda row: max(map(_rank, row.error.values())), reverse=True)[:count]

    def table(self, worst: int | None = 5) -> "Table":
        """Return a `rich` table of each recipe's `worst` layers, or with None, of all. `print(report)` shows it."""
        from rich import box
        from rich.table import Table
        from rich.text import Text

        layers, errors = len(self._layers()), self._errors()
        caption = None if worst is None or worst >= layers else f"the worst {worst} of {layers} layers"
        table = Table(box=box.SIMPLE_HEAD, caption=caption, pad_edge=False, collapse_padding=True)
        table.add_column("recipe", overflow="fold")
        table.add_column("layer", overflow="fold")
        for heading in (*[f"{name}\nerror" for name in errors], *_SHARES):
            table.add_column(heading, justify="right", no_wrap=True)
        for recipe in self._recipes():
            for row in (
                [row for row in self.rows if row.recipe == recipe] if worst is None else self.worst(recipe, worst)
            ):
                numbers = [_percent(row.error.get(name)) for name in errors]
                shares = [_largest(getattr(row, kind)) for kind in _SHARES]
                table.add_row(Text(printable(recipe)), Text(printable(row.layer)), *numbers, *shares)
            table.add_section()
        return table

    def write_json(self, path: str | Path) -> None:
        """Write every row, with null for NaN. A failure leaves an old file whole."""
        rows = [asdict(row) for row in self.rows]
        for numbers in (row[kind] for row in rows for kind in ("error", *_SHARES)):
            numbers |= {name: None for name, value in numbers.items() if not math.isfinite(value)}
        document = {"version": 1, "rows": rows, "skipped": self.skipped}
        with drafts.replacing(path) as draft:
            draft.write_text(json.dumps(document, indent=1) + "\n", "utf-8")

    def plot(self, path: str | Path) -> None:
        """Draw every layer under every recipe, in the format that the path's suffix names, such as .png or .svg."""
        import matplotlib
        from matplotlib.figure import Figure

        format = Path(path).suffix[1:].lower() or "png"
        if format == "pgf":
            raise ValueError("path cannot end in .pgf, for which TeX would read the layers' names; use .pdf")
        places = {layer: index for index, layer in enumerate(self._layers())}
        panels = [(f"{name} error", "error", [name]) for name in self._errors()]
        panels += [(kind, kind, ["x", "weight", "dy"]) for kind in _SHARES]
        # Names come from users' files, and must not be read as mathematics or TeX.
        with matplotlib.rc_context({"text.parse_math": False, "text.usetex": False, "font.size": 8}):
            size = 3 + 2 * len(panels), 1.5 + 0.14 * min(len(places), _NAMED_LAYERS)
            figure = Figure(figsize=size, layout="constrained")
            axes = figure.subplots(1, len(panels), sharey=True)
            for axis, (title, kind, names) in zip(axes, panels, strict=True):
                for index, recipe in enumerate(self._recipes()):
                    rows = [row for row in self.rows if row.recipe == recipe]
                    values = [
                        100 * max([getattr(row, kind).get(name, -math.inf) for name in names], key=_rank)
                        for row in rows
                    ]
                    axis.plot(
                        values,
                        [places[row.layer] for row in rows],
                        "o+xs^v*"[index % 7],
                        markersize=4,
                        fillstyle="none",
                    )
                axis.set(title=title, xlabel="%")
                axis.grid(alpha=0.3)
            if len(places) <= _NAMED_LAYERS:
                axes[0].set_yticks(range(len(places)), [printable(layer)[-_NAME_LENGTH:] for layer in places])
            else:
                axes[0].set_ylabel("layer")
            axes[0].set_ylim(len(places) - 0.5, -0.5)
            figure.legend(axes[0].lines, map(printable, self._recipes()), loc="outside upper center", ncols=7)
            with drafts.replacing(path) as draft:
                figure.savefig(draft, format=format, dpi=120)

    def __repr__(self) -> str:
        from rich.console import Console

        console = Console(color_system=None, force_jupyter=False)
        with console.capture() as capture:
            console.print(self.table())
        return "\n".join([capture.get().rstrip(), *self.notes()])

    def notes(self) -> list[str]:
        """Return a line for each reason that layers were skipped."""
        names: dict[str, list[str]] = {}
        for name, reason in self.skipped.items():
            names.setdefault(reason, []).append(name)
        others = {reason: f" and {len(each) - 1} more" if each[1:] else "" for reason, each in names.items()}
        return [printable(f"skipped {each[0]}{others[reason]}: {reason}") for reason, each in names.items()]

    def _layers(self) -> list[str]:
        return list(dict.fromkeys(row.layer for row in self.rows))

    def _recipes(self) -> list[str]:
        return list(dict.fromkeys(row.recipe for row in self.rows))

    def _errors(self) -> list[str]:
        return list(dict.fromkeys(name for row in self.rows for name in row.error))


def printable(text: str) -> str:
    """Spell out control characters, which a terminal would obey."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def tracked(items: Sequence[Item], progress: bool) -> Iterator[Item]:
    """Yield the items, under a progress bar if asked and standard error is a terminal or a notebook."""
    if not progress:
        return iter(items)
    from rich.console import Console
    from rich.progress import track

    console = Console(stderr=True)
    shown = console.is_terminal or console.is_jupyter
    return iter(track(items, "Inspecting", console=console, transient=True, disable=not shown))


def _rank(value: float) -> float:
    return math.inf if math.isnan(value) else value


def _percent(value: float | None) -> str:
    return "-" if value is None else "NaN" if math.isnan(value) else f"{value:.2%}"


def _largest(shares: dict[str, float]) -> str:
    """Name the tensor too, if there are several and the share shows."""
    name = max(shares, key=lambda name: _rank(shares[name]), default="")
    text = _percent(shares.get(name))
    return text if len(shares) < 2 or text == _percent(0) else f"{name.replace('weight', 'w')} {text}"
