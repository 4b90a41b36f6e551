"""How results are displayed: the reportable measures, numbers, and tables in Markdown, LaTeX or CSV.

User-supplied text is escaped for each format.
"""

import math
import re
import unicodedata
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import TYPE_CHECKING

from antiexplore.utils.errors import UserError, make_unknown_name_error

if TYPE_CHECKING:  # The CLI imports this module, and `--help` must not wait for pandas.
    import pandas as pd

FORMATS = ("markdown", "latex", "csv")

_LATEX_ESCAPES = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    **{character: f"{{{character}}}" for character in "[]*"},  # After \\ these would parse as its arguments.
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "†": r"$^\dagger$",
    "−": "$-$",
    "±": r"$\pm$",
    "×": r"$\times$",
    "≈": r"$\approx$",
    "≤": r"$\leq$",
    "≥": r"$\geq$",
    "∞": r"$\infty$",
    "∇": r"$\nabla$",
    # pdflatex has Greek letters only in math mode, and no commands for those that look like Latin letters.
    **{
        letter: f"$\\{name.title() if letter.isupper() else name}$"
        for letter in "αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΦΨΩ"
        for name in [unicodedata.name(letter).split()[-1].lower().replace("lamda", "lambda")]
    },
}
_DECIMAL_PATTERN = re.compile(r"-?\d+(?=\.\d)")  # the integer part of a cell that starts with a decimal
_HEADER_BREAK_PATTERN = re.compile(r" (?=\(|\w+=|policy$)")  # before "(quoted)" or a hyperparameter
_FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")


@dataclass(frozen=True)
class Measure:
    """A quantity that `--measure` can report instead of the score, and how it is displayed and ranked.

    Attributes:
        axis_label: Label of a plot axis.
        description: Noun phrase for a caption.
        scale: Factor from the stored value to the displayed one.
        sign: 1 if higher is better, -1 if lower is better.
    """

    axis_label: str
    description: str
    scale: float = 1
    sign: int = 1

    @property
    def is_percentage(self) -> bool:
        return self.scale == 100


ESTIMATE = "estimate"
MEASURES = {
    "success": Measure("success rate, %", "success rate, in percent of the evaluation episodes", scale=100),
    "first_reward": Measure(
        "agent steps to the first reward",
        "number of agent steps to the first positive reward (the run length if there was none)",
        sign=-1,
    ),
    "coverage": Measure("state coverage, %", "state coverage, in percent of the free grid cells", scale=100),
    "tv_share": Measure(
        "agent steps at the TV, %", "percentage of the agent steps that end at the TV", scale=100, sign=-1
    ),
    ESTIMATE: Measure(
        "off-policy estimate of the return",
        "return from model-based off-policy evaluation (estimated, not measured)",
    ),
}
# The results that run.json and metrics.csv hold. The estimate is in a separate file.
RESULT_COLUMNS = ["return", "score", *(name for name in MEASURES if name != ESTIMATE)]


@dataclass(frozen=True)
class BoldCell:
    """A table cell with `text` in bold, followed by `suffix` in regular weight."""

    text: str
    suffix: str = ""


def get_sign(measure: str) -> int:
    """Return 1 if higher is better and -1 if lower is better. An empty `measure` is the score."""
    return MEASURES[measure].sign if measure in MEASURES else 1


def get_scale(measure: str) -> float:
    """Return the factor from stored to displayed values. An empty `measure` is the score."""
    return MEASURES[measure].scale if measure in MEASURES else 1


def render_table(
    cells: "pd.DataFrame",
    caption: str,
    format: str,
    note: str = "",
    label: str = "",
    rule_rows: Collection[int] = (),
) -> str:
    """Render a table in one of `FORMATS`. CSV has only the header and the cells.

    Args:
        cells: The rows, with the column names as the header.
        caption: What the table shows, in at most two sentences.
        format: One of `FORMATS`.
        note: The details, which go below the table.
        label: The key of LaTeX's `\\label`.
        rule_rows: The indices of the rows that have a rule above them in LaTeX.
    """
    if format not in FORMATS:
        raise make_unknown_name_error("format", format, FORMATS)
    if label and format != "latex":
        raise UserError("--label applies only to LaTeX. Add --format latex, or omit it.")
    if not re.fullmatch(r"[\w:./-]*", label, re.ASCII):
        raise UserError(f"--label {label!r} is not a LaTeX key. Use letters, digits and : . / _ -")
    if format == "csv":
        cells = cells.map(_escape_formula).rename(columns=_escape_formula)
        return cells.to_csv(index=False, lineterminator="\n").rstrip("\n")
    caption, note = " ".join(caption.split()), " ".join(note.split())
    if format == "latex":
        return _render_latex(cells, caption, note, label, rule_rows)
    from tabulate import tabulate

    header, *rows = [
        [_render_cell(cell, _escape_markdown, "**{}**") for cell in row]
        for row in [cells.columns, *cells.values]
    ]
    paragraphs = map(_escape_markdown, filter(None, [caption, note and f"Note: {note}"]))
    return "\n\n".join([tabulate(rows, header, "github", disable_numparse=True), *paragraphs])


def format_count(count: int, noun: str) -> str:
    """Format a count with a singular or plural noun, as in "1 run" and "1,200 runs"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_statistic(
    value: float, std: float = math.nan, low: float = math.nan, high: float = math.nan, decimals: int = 1
) -> str:
    """Format "value ± std [low, high]", omitting the parts that are NaN."""
    text = f"{value:z.{decimals}f}"
    if not math.isnan(std):
        text += f" ± {std:.{decimals}f}"
    if not math.isnan(low):
        text += f" [{low:z.{decimals}f}, {high:z.{decimals}f}]"
    return text


def _render_latex(
    cells: "pd.DataFrame", caption: str, note: str, label: str, rule_rows: Collection[int]
) -> str:
    columns = [_render_latex_column(str(name), list(column)) for name, column in cells.items()]
    first_header, second_header, *rows = zip(*columns, strict=True)
    header_lines = [" & ".join(row) + r" \\" for row in (first_header, second_header) if any(row)]
    row_lines = [
        r"\midrule " * (index in rule_rows) + " & ".join(row) + r" \\" for index, row in enumerate(rows)
    ]
    note_lines = [
        r"\par\smallskip",
        rf"\parbox{{\linewidth}}{{\footnotesize\raggedright {_escape_latex(note)}}}",
    ]
    return "\n".join(
        [
            r"\begin{table}  % needs \usepackage{booktabs}; with graphicx too, a wide table shrinks to fit",
            r"\centering",
            rf"\caption{{{_escape_latex(caption)}}}" + (rf"\label{{{label}}}" if label else ""),
            r"\smallskip\small\setlength{\tabcolsep}{4pt}",
            r"\providecommand{\resizebox}[3]{#3}",
            r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
            rf"\begin{{tabular}}{{{'l' * len(columns)}}}",
            *[r"\toprule", *header_lines, r"\midrule", *row_lines, r"\bottomrule"],
            r"\end{tabular}}",
            *(note_lines if note else []),
            r"\end{table}",
        ]
    )


def _render_latex_column(name: str, cells: list[object]) -> list[str]:
    """Return two header lines and the cells. A column of decimals is aligned on the decimal point."""
    header = [
        _escape_latex(line) for line in [*_HEADER_BREAK_PATTERN.split(" ".join(name.split()), 1), ""][:2]
    ]
    texts = [_render_cell(cell, _escape_latex, r"\textbf{{{}}}") for cell in cells]
    matches = [
        _DECIMAL_PATTERN.match(cell.text if isinstance(cell, BoldCell) else str(cell)) for cell in cells
    ]
    if 2 * sum(map(bool, matches)) <= sum(map(bool, texts)):
        return [*header, *texts]
    width = max(len(match[0]) for match in matches if match)
    for index, match in enumerate(matches):
        if match:
            padding = "0" * (width - len(match[0]))
            texts[index] = (padding and rf"\phantom{{{padding}}}") + re.sub(
                r"(?<![\w=])-(?=\d)", "$-$", texts[index]
            )
    return [*header, *texts]


def _render_cell(cell: object, escape: Callable[[str], str], bold_template: str) -> str:
    if isinstance(cell, BoldCell):
        return bold_template.format(escape(cell.text)) + escape(re.sub(r"\s+", " ", cell.suffix))
    return escape(" ".join(str(cell).split()))


def _escape_markdown(text: str) -> str:
    # Intraword underscores, and brackets that do not form a link, are literal in Markdown and stay unescaped.
    return re.sub(r"[\\`*<>|&~$]|\](?=[(\[])|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", text)


def _escape_latex(text: str) -> str:
    escaped = "".join(_LATEX_ESCAPES.get(character, character) for character in text)
    return re.sub(r"-(?=-)", "-{}", escaped)  # Two hyphens would become a dash.


def _escape_formula(cell: object) -> object:
    """Prefix an apostrophe to text that a spreadsheet would evaluate as a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(_FORMULA_PREFIXES) else cell
