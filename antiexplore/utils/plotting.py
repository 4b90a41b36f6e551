"""The Matplotlib style and panel layout that all figures share."""

import math
import textwrap
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from io import BytesIO
from pathlib import Path
from typing import Any

import matplotlib.style
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.textpath import text_to_path

from antiexplore.utils.errors import UserError

# The colorblind-safe palette of Okabe and Ito.
COLORS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000"]
PANEL_SIZE = (3.2, 2.5)  # inches
COLUMN_WIDTH, PAGE_WIDTH = 3.25, 6.75  # inches, as in a two-column paper

_LINE_STYLES = ["-", "--", ":", "-."]
_CAPTION_CHARACTERS_PER_INCH = 17
_RC_PARAMS = {
    "font.size": 9,
    "axes.titlesize": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.prop_cycle": f"cycler(color={COLORS})",
    "legend.frameon": False,
    "savefig.dpi": 150,
    "pdf.fonttype": 42,  # TrueType, because publishers reject Type 3 fonts.
    "text.parse_math": False,  # A $ in a user-supplied name is literal.
}
# For a figure that is printed at its own size.
_PAPER_RC_PARAMS = {
    "font.size": 8,
    "axes.titlesize": 8,
    "axes.linewidth": 0.6,
    "lines.linewidth": 1.2,
    "legend.columnspacing": 1.4,
    **{f"{axis}tick.labelsize": 7 for axis in "xy"},
    **{f"{axis}tick.major.width": 0.6 for axis in "xy"},
    **{f"{axis}tick.major.size": 2.5 for axis in "xy"},
}
_PAPER_CHARACTER_WIDTH = 0.062  # inches


class StyledFigure(Figure):
    """A figure that is saved in the style in which it was created, and that a notebook can display."""

    def __init__(self, rc_params: dict[str, Any], **options: Any) -> None:
        super().__init__(**options)
        self._rc_params = rc_params

    def savefig(self, *arguments: Any, **options: Any) -> None:
        with matplotlib.style.context(["default", self._rc_params]):
            super().savefig(*arguments, **options)

    def _repr_png_(self) -> bytes:
        self.savefig(buffer := BytesIO(), format="png", dpi=120)
        return buffer.getvalue()


def wrap_text(text: str, width: float) -> str:
    """Break `text` at spaces into lines of about `width` inches in the font of a paper's figure."""
    length = max(1, int(width / _PAPER_CHARACTER_WIDTH))
    options: dict[str, Any] = {"break_long_words": False, "break_on_hyphens": False}
    return "\n".join(textwrap.fill(line, length, **options) for line in text.split("\n"))


def get_line_style(index: int) -> dict[str, Any]:
    """Return the `Axes.plot` keywords of line number `index`, cycling through colors and then dashes."""
    cycle, color_index = divmod(index, len(COLORS))
    return {"color": COLORS[color_index], "linestyle": _LINE_STYLES[cycle % len(_LINE_STYLES)]}


@contextmanager
def create_figure(
    path: Path | None,
    count: int,
    columns: int = 3,
    size: tuple[float, float] = PANEL_SIZE,
    shared: bool = False,
    caption: str = "",
    width: float | None = None,
    legend_key: Callable[[str], int] | None = None,
) -> Iterator[list[Axes]]:
    """Yield a grid of axes, then add one legend for all labeled artists and save the figure.

    Args:
        path: Output file. Its suffix selects the image format. If None, the figure is not saved.
        count: Number of panels.
        columns: Maximum number of panels in a row.
        size: Width and height of one panel, in inches.
        shared: Whether the panels share their x and y axes.
        caption: Text to print above the panels.
        width: The exact width of the figure in inches, for printing at that size. It selects 8-point text.
        legend_key: Sorts the legend's labels, which then fill it row by row. It requires `width`.
    """
    columns = min(columns, count)
    rows = math.ceil(count / columns)
    rc_params: dict[str, Any] = _RC_PARAMS | (_PAPER_RC_PARAMS | {"savefig.dpi": 200} if width else {})
    with matplotlib.style.context(["default", rc_params]):
        figure_size = (width or max(4.5, size[0] * columns), size[1] * rows)
        figure = StyledFigure(rc_params, figsize=figure_size, layout="constrained")
        if path and path.suffix[1:] not in figure.canvas.get_supported_filetypes():
            raise UserError(f"Cannot infer an image format from {path}. Use the suffix .png, .svg or .pdf.")
        grid = figure.subplots(rows, columns, squeeze=False, sharex=shared, sharey=shared)
        for unused_axes in grid.flat[count:]:
            unused_axes.remove()
        yield list(grid.flat[:count])
        if shared:  # A panel above a removed one is now the bottom of its column, and needs tick labels.
            for axes in grid.flat[count - columns : count]:
                axes.tick_params(labelbottom=True)
        _add_legend(figure, legend_key, is_paper_size=bool(width))
        _add_caption(figure, caption)
        if path:
            path.parent.mkdir(parents=True, exist_ok=True)
            figure.savefig(path)


def _add_legend(figure: Figure, key: Callable[[str], int] | None, is_paper_size: bool) -> None:
    handles: dict[str, Artist] = {}
    for axes in figure.axes:
        for handle, label in zip(*axes.get_legend_handles_labels(), strict=True):
            handles.setdefault(label, handle)
    if not handles:
        return
    width = figure.get_figwidth()
    texts = {label: wrap_text(label, width - 0.6) if is_paper_size else label for label in handles}
    labels = sorted(handles, key=key) if key else list(handles)
    if key:
        # An entry has a handle, padding and column spacing of 4.2 font sizes.
        widths = [_measure_text(texts[label]) + 4.2 * FontProperties().get_size() / 72 for label in labels]
        counts = range(1, len(labels) + 1)
        fitting_counts = [
            count for count in counts if sum(max(widths[i::count]) for i in range(count)) < width
        ]
        columns = max(fitting_counts, default=1)
        # Matplotlib fills a legend column by column.
        labels = [label for index in range(columns) for label in labels[index::columns]]
    else:
        entry_inches = (0.6 + 0.07 * max(map(len, labels))) * (8 / 9 if is_paper_size else 1)
        columns = max(1, min(len(labels), int(width / entry_inches)))
    line_count = math.ceil(sum(text.count("\n") + 1 for text in texts.values()) / columns)
    figure.set_figheight(figure.get_figheight() + 0.1 + (0.17 if is_paper_size else 0.2) * line_count)
    location: Any = "outside lower center"  # Matplotlib's type stubs lack the "outside" locations.
    figure.legend(
        [handles[label] for label in labels], [texts[label] for label in labels], loc=location, ncols=columns
    )


def _measure_text(text: str) -> float:
    """Return the width in inches of the longest line of `text`, in the current font."""
    lines = text.split("\n")
    return (
        max(text_to_path.get_text_width_height_descent(line, FontProperties(), False)[0] for line in lines)
        / 72
    )


def _add_caption(figure: Figure, caption: str) -> None:
    length = int(figure.get_figwidth() * _CAPTION_CHARACTERS_PER_INCH)
    if lines := textwrap.wrap(caption, length, break_on_hyphens=False):
        figure.set_figheight(figure.get_figheight() + 0.1 + 0.12 * len(lines))
        figure.suptitle("\n".join(lines), fontsize=7)
