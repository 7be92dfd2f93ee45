"""Render tables and plots in a terminal, or as one self-contained HTML file."""

import base64
import io
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from html import escape
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import rich.box
import rich.console
import rich.table
from rich.text import Text

from latechunk.utils.terminal import sanitize_line

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Plot = tuple[str, Callable[["Axes"], None]]

_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; max-width: 72rem; margin: 2rem auto; padding: 0 1rem }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .2rem .7rem; border-bottom: 1px solid #ddd; text-align: right }
.label { text-align: left }
img { max-width: 100% }
"""


class Table(NamedTuple):
    title: str
    columns: list[str]
    rows: list[list[str]]
    label_column_count: int = 1
    """The number of leading columns that hold text and are left-aligned."""


@dataclass(frozen=True)
class Report:
    title: str
    summary: Sequence[str]
    tables: Sequence[Table]
    plots: Sequence[Plot] = ()
    data: Any = None
    """The same results in JSON-serializable form."""
    conclusions: Sequence[str] = ()
    """The lines that open the report."""

    def print(self) -> None:
        """Print the summary and tables to stdout, with control characters sanitized."""
        console = rich.console.Console(width=180, markup=False, highlight=False, emoji=False)
        if self.conclusions:
            conclusions = "\n".join(map(sanitize_line, self.conclusions))
            console.print(conclusions, style="bold", end="\n\n", soft_wrap=True)
        console.print("\n".join(map(sanitize_line, self.summary)), soft_wrap=True)
        for table in self.tables:
            rich_table = rich.table.Table(
                title=sanitize_line(table.title), title_justify="left", box=rich.box.SIMPLE_HEAD
            )
            for index, column in enumerate(table.columns):
                header = Text(sanitize_line(column))
                rich_table.add_column(
                    header, justify="left" if index < table.label_column_count else "right"
                )
            for row in table.rows:
                rich_table.add_row(*(Text(sanitize_line(cell)) for cell in row))
            console.print(rich_table)

    def write_html(self, path: Path) -> None:
        """Write the summary, plots and tables to `path`."""
        elements = [
            f'<!doctype html><html lang="en"><meta charset="utf-8"><title>{self.title}</title>',
            f"<style>{_STYLE}</style><h1>{self.title}</h1>",
            *(f"<p><strong>{escape(line)}</strong></p>" for line in self.conclusions),
            f"<p>{'<br>'.join(map(escape, self.summary))}</p>",
            *(_render_plot(*plot) for plot in self.plots),
            *map(_render_table, self.tables),
        ]
        path.write_text("\n".join(elements) + "\n</html>\n", "utf-8", "backslashreplace")


def _render_table(table: Table) -> str:
    def render_row(tag: str, cells: list[str]) -> str:
        classes = [' class="label"'] * table.label_column_count + [""] * len(cells)
        pairs = zip(classes, cells, strict=False)
        return (
            "<tr>"
            + "".join(f"<{tag}{attribute}>{escape(cell)}</{tag}>" for attribute, cell in pairs)
            + "</tr>"
        )

    lines = [render_row("th", table.columns), *(render_row("td", row) for row in table.rows)]
    return f"<h2>{escape(table.title)}</h2><table>{''.join(lines)}</table>"


def _render_plot(title: str, draw: Callable[["Axes"], None]) -> str:
    from matplotlib.figure import Figure  # matplotlib takes a second to import

    figure = Figure((11, 4), layout="constrained")
    axes = figure.subplots()
    draw(axes)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside right center", frameon=False)
    image = io.BytesIO()
    figure.savefig(image, format="svg")
    source = f"data:image/svg+xml;base64,{base64.b64encode(image.getvalue()).decode()}"
    return f'<h2>{title}</h2><img alt="{title}" src="{source}">'
