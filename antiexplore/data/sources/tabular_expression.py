"""Reward expressions over a table's columns.

Python's parser builds the syntax tree, which this module interprets in float64. It is never compiled or run.
"""

import ast
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, Self

import numpy as np

from antiexplore.data.sources.tabular_columns import ColumnParser
from antiexplore.policy.state_encoder import is_number, normalize_category
from antiexplore.utils.errors import UserError

MAX_EXPRESSION_LENGTH = 2000  # characters
MAX_OPERATIONS = 200  # also bounds the recursion depth


def _make_predicate(compute: Callable[..., Any]) -> Callable[..., np.ndarray]:
    """Return a function that gives 0 or 1, or NaN if an operand is NaN, so that it hides no invalid value."""
    return lambda *operands: np.where(
        reduce(np.logical_or, map(np.isnan, operands)), np.nan, compute(*operands)
    )


def _select(condition: np.ndarray, if_true: np.ndarray, if_false: np.ndarray) -> np.ndarray:
    return np.where(np.isnan(condition), np.nan, np.where(condition != 0, if_true, if_false))


_OPERATORS: dict[type, Callable[..., np.ndarray]] = {
    ast.Add: np.add,
    ast.Sub: np.subtract,
    ast.Mult: np.multiply,
    ast.Div: np.divide,
    ast.Mod: np.mod,
    ast.Pow: np.power,
    ast.UAdd: np.positive,
    ast.USub: np.negative,
    ast.Not: _make_predicate(np.logical_not),
    # As in Python, the right operand does not count if the left one decides.
    ast.And: lambda left, right: _select(left, right, left),
    ast.Or: lambda left, right: _select(left, left, right),
    ast.Lt: _make_predicate(np.less),
    ast.LtE: _make_predicate(np.less_equal),
    ast.Gt: _make_predicate(np.greater),
    ast.GtE: _make_predicate(np.greater_equal),
    ast.Eq: _make_predicate(np.equal),
    ast.NotEq: _make_predicate(np.not_equal),
}
# Each function with its number of arguments. None means two or more.
_FUNCTIONS: dict[str, tuple[Callable[..., np.ndarray], int | None]] = {
    "abs": (np.abs, 1),
    "sqrt": (np.sqrt, 1),
    "exp": (np.exp, 1),
    "log": (np.log, 1),
    "min": (lambda *values: reduce(np.minimum, values), None),
    "max": (lambda *values: reduce(np.maximum, values), None),
    "clip": (np.clip, 3),
    "where": (_select, 3),
}
_KEYWORDS = ("and", "or", "not", "if", "else")
_GRAMMAR = f"Use columns, numbers, + - * / % ^, comparisons, and, or, not, and {', '.join(_FUNCTIONS)}."


@dataclass(frozen=True)
class RewardExpression:
    """A parsed expression.

    Attributes:
        text: The expression as the description has it.
        is_cost: Whether the reward is the negative of its value.
        tree: Its syntax tree, in which the name `_0` is the first of `column_names`, and so on.
        column_names: The columns that it uses, as the table spells them.
    """

    text: str
    is_cost: bool
    tree: ast.expr
    column_names: tuple[str, ...]

    @classmethod
    def parse(
        cls, text: str, is_cost: bool, names: Sequence[str], find_column: Callable[[str], str], origin: str
    ) -> Self:
        """Parse `text` for a table that has the columns `names`.

        A column is given by its full name in any letter case, where the longest match wins, or else by an
        identifier or by text in backticks. `find_column` maps each to the table's spelling.
        """
        subject = f"{origin}: the {'cost' if is_cost else 'reward'} {text[:80]!r}"
        if len(text) > MAX_EXPRESSION_LENGTH:
            raise UserError(
                f"{subject} is over {MAX_EXPRESSION_LENGTH:,} characters. Compute it as a column."
            )
        source = " ".join(text.split())
        full_names = [name for name in names if name.lower() in source.lower() and re.search(r"\w", name)]
        full_names = [name for name in full_names if not (is_number(name) or name.lower() in _KEYWORDS)]
        name_pattern = "|".join(map(re.escape, sorted(full_names, key=len, reverse=True))) or "(?!)"
        tokens = (
            r"""(?P<string>"[^"\\]*"|'[^'\\]*')|`(?P<quoted>[^`]+)`"""
            rf"|(?<![\w.])(?:(?P<full>(?i:{name_pattern}))(?![\w.])|(?P<word>[^\W\d]\w*))|(?P<symbol>[\^−–#])"
        )
        column_names: list[str] = []

        def replace_token(match: re.Match[str]) -> str:
            is_call = source[match.end() :].lstrip().startswith("(")
            if match["symbol"]:
                return {"^": "**", "−": "-", "–": "-", "#": "?"}[match[0]]  # "#" would comment out the rest
            if match["string"] or match["word"] in _KEYWORDS:
                return match[0]
            if is_call and match[0].lower() in _FUNCTIONS:
                return match[0].lower()
            if is_call and match["word"]:
                raise UserError(f"{subject} has {match[0]!r}, which is no function or column.\n{_GRAMMAR}")
            if (name := find_column(match["quoted"] or match[0])) not in column_names:
                column_names.append(name)
            return f" _{column_names.index(name)} "

        try:
            tree = ast.parse(re.sub(tokens, replace_token, source).strip(), mode="eval").body
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            raise UserError(f"{subject} is not a valid expression.\n{_GRAMMAR}") from None
        leaf_types = ast.Name, ast.Constant
        operations = [x for x in ast.walk(tree) if isinstance(x, ast.expr) and not isinstance(x, leaf_types)]
        if len(operations) > MAX_OPERATIONS:
            raise UserError(f"{subject} has over {MAX_OPERATIONS} operations. Compute it as a column.")
        return cls(text, is_cost, tree, tuple(column_names))

    @property
    def label(self) -> str:
        """The reward's name in the load report and in error messages."""
        return f"-({self.text})" if self.is_cost else self.text

    @property
    def text_names(self) -> list[str]:
        """The columns that are compared with text."""
        comparisons = filter(None, map(_match_text_comparison, ast.walk(self.tree)))
        return [self.column_names[index] for index, _, _ in comparisons]

    def evaluate(self, parser: ColumnParser) -> np.ndarray:
        """Return the rewards, [row_count] float32, with NaN where a column that they use is missing.

        Raises:
            UserError: If the expression has an unsupported operation, or a row has no finite result.
        """
        evaluator = _Evaluator(self, parser)
        with np.errstate(all="ignore"):
            values = np.broadcast_to(evaluator.evaluate(self.tree), len(parser.table))
            rewards = (0 - values if self.is_cost else values).astype(np.float32)
        if len(rows := np.flatnonzero(~np.isfinite(rewards) & ~evaluator.is_missing)):
            raise UserError(
                f"{evaluator.subject} is {values[rows[0]]:g} at {parser.format_row_location(rows[0])}, which "
                "is not a finite float32.\nCheck for a division by zero, an overflow, or the log or root of "
                "a negative number. where(condition, a, b) can exclude such rows."
            )
        rewards[evaluator.is_missing] = np.nan
        return rewards


def _match_text_comparison(node: ast.AST) -> tuple[int, type, str] | None:
    """For a node such as `grade == "A"`, return the index of the column, the operator and the text."""
    match node:
        case ast.Compare(ast.Name(name), [ast.Eq() | ast.NotEq() as operator], [ast.Constant(str() as text)]):
            return (int(name[1:]), type(operator), text) if name[1:].isdigit() else None
    return None


class _Evaluator:
    """Interprets the supported nodes of a syntax tree, and tracks the rows that have a missing operand."""

    def __init__(self, expression: RewardExpression, parser: ColumnParser) -> None:
        self._names = {f"_{index}": name for index, name in enumerate(expression.column_names)}
        self._parser, self._columns = parser, dict[str, np.ndarray]()
        self.subject = f"{parser.origin}: the reward {expression.label[:80]!r}"
        self.is_missing = np.zeros(len(parser.table), bool)

    def evaluate(self, node: ast.expr) -> np.ndarray:
        match node:
            case ast.Constant(int() | float() as value):
                return np.array(float(str(value)))  # an integer beyond float64 becomes infinite
            case ast.Name(name) if name in self._names:
                return self._read_numbers(self._names[name])
            case ast.UnaryOp(operator, operand) if type(operator) in _OPERATORS:
                return _OPERATORS[type(operator)](self.evaluate(operand))
            case ast.BinOp(left, operator, right) if type(operator) in _OPERATORS:
                return _OPERATORS[type(operator)](self.evaluate(left), self.evaluate(right))
            case ast.BoolOp(operator, operands):
                return reduce(_OPERATORS[type(operator)], map(self.evaluate, operands))
            case ast.IfExp(condition, if_true, if_false):
                return _select(*map(self.evaluate, (condition, if_true, if_false)))
            case ast.Compare() if comparison := _match_text_comparison(node):
                index, operator_type, category = comparison
                return _OPERATORS[operator_type](*self._read_category(self._names[f"_{index}"], category))
            case ast.Compare(left, operators, others) if all(type(x) in _OPERATORS for x in operators):
                values = list(map(self.evaluate, [left, *others]))
                results = [_OPERATORS[type(x)](*values[i : i + 2]) for i, x in enumerate(operators)]
                return reduce(np.minimum, results)
            case ast.Call(ast.Name(name), arguments, []) if name in _FUNCTIONS:
                function, count = _FUNCTIONS[name]
                if len(arguments) != (count or max(2, len(arguments))):
                    raise UserError(
                        f"{self.subject} gives {name} {len(arguments)} arguments. It takes "
                        f"{count or 'two or more'}."
                    )
                return function(*map(self.evaluate, arguments))
        raise UserError(f"{self.subject} has an unsupported operation.\n{_GRAMMAR}")

    def _read_numbers(self, name: str) -> np.ndarray:
        if name not in self._columns:
            self._columns[name] = self._parser.parse_floats(name)
            self.is_missing |= np.isnan(self._columns[name])
        return self._columns[name]

    def _read_category(self, name: str, category: str) -> tuple[np.ndarray, np.ndarray]:
        """Return the codes of a column's cells, and the code of `category`."""
        categories, [codes] = self._parser.parse_categories([name])
        if normalize_category(category) not in map(normalize_category, categories.names):
            raise UserError(
                f"{self.subject} compares {name!r} with {category!r}, which it never is. Its categories are "
                f"{', '.join(categories.names):.200}."
            )
        self.is_missing |= np.isnan(codes)
        return codes, np.array(categories.find_codes([category]), np.float32)
