"""Arithmetic expressions in a study file. They are parsed and never run as Python."""

import ast
import keyword
import math
import operator
import re
import threading
from collections.abc import Collection, Mapping
from typing import NamedTuple

import simpleeval

from mcstudy.errors import InputError, build_unknown_name_error

_MAX_EXPRESSION_LENGTH = 500
_FUNCTIONS = {
    "abs": abs,
    "min": min,
    "max": max,
    "round": lambda x, decimals=0: round(x, int(decimals)),
    **{name: getattr(math, name) for name in ("sqrt", "exp", "log", "log2", "log10")},
    "ceil": lambda x: math.ceil(round(x, 9)),
    "floor": lambda x: math.floor(round(x, 9)),
}
_OPERATORS = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: math.pow,  # works in floats, so 9**9**9 overflows immediately instead of exhausting memory
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}
_RESERVED_WORD = re.compile(rf"\b({'|'.join(sorted(set(keyword.kwlist) - {'and', 'or', 'not'}))})\b")
_ESCAPE_PREFIX = "_keyword_"


class _ThreadState(threading.local):
    """An evaluator for each thread, because it holds the values of the names and is slow to create."""

    def __init__(self) -> None:
        self.evaluator = simpleeval.SimpleEval(operators=_OPERATORS, functions=_FUNCTIONS)


_thread_state = _ThreadState()


class Grammar(NamedTuple):
    """What an expression may contain besides numbers and names: AST node types, functions, and those in words."""

    nodes: tuple[type[ast.AST], ...]
    functions: Collection[str]
    description: str


class ParsedExpression(NamedTuple):
    """A validated syntax tree, and the names in it that are not functions, in order of appearance."""

    tree: ast.expr
    names: tuple[str, ...]


_GRAMMAR = Grammar(nodes=tuple(_OPERATORS), functions=_FUNCTIONS, description="+ - * / ** and functions such as sqrt")


def _is_allowed(node: ast.AST, grammar: Grammar) -> bool:
    if isinstance(node, ast.Constant):
        return type(node.value) in (int, float)
    return isinstance(node, (ast.BinOp, ast.UnaryOp, ast.Call, ast.Name, ast.Load, *grammar.nodes))


def parse_expression(key: str, text: str, grammar: Grammar) -> ParsedExpression:
    """Parse `text`, the value of the setting `key`, or raise `InputError` if it is outside `grammar`."""
    label = f'{key} = "{text:.60}"'
    source = text.strip().replace("^", "**") if len(text) < _MAX_EXPRESSION_LENGTH else ""
    try:
        # A name may be a Python keyword, such as `class` or `yield`.
        tree = ast.parse(_RESERVED_WORD.sub(rf"{_ESCAPE_PREFIX}\1", source), mode="eval").body
    except SyntaxError, ValueError:
        raise InputError(f"{label} is not a number or arithmetic.") from None
    nodes = list(ast.walk(tree))
    callees = [node.func for node in nodes if isinstance(node, ast.Call)]
    for node in nodes:
        if not _is_allowed(node, grammar):
            raise InputError(f"{label} may contain only numbers, names, {grammar.description}.")
        if isinstance(node, ast.Name):
            node.id = node.id.removeprefix(_ESCAPE_PREFIX)
        if node in callees and getattr(node, "id", None) not in grammar.functions:
            raise build_unknown_name_error(f"function in {key}:", ast.unparse(node), grammar.functions)
    operands = [node for node in nodes if isinstance(node, ast.Name) and node not in callees]
    operands.sort(key=lambda node: (node.lineno, node.col_offset))
    return ParsedExpression(tree, names=tuple(dict.fromkeys(node.id for node in operands)))


class Expression:
    """The arithmetic `text` that is the value of the parameter `key`.

    Attributes:
        names: The parameters that the expression uses.
    """

    def __init__(self, key: str, text: str) -> None:
        self.text = text
        self._label = f'{key} = "{text:.60}"'
        self._tree, self.names = parse_expression(key, text, _GRAMMAR)

    def evaluate(self, values: Mapping[str, object]) -> float:
        """Evaluate the expression, given the `values` of its `names`."""
        numbers = {}
        for name, value in values.items():
            if not isinstance(value, int | float):
                raise InputError(f"{self._label} uses {name}, which is not a number.")
            numbers[name] = float(value)
        _thread_state.evaluator.names = numbers
        try:
            return float(_thread_state.evaluator.eval(self.text, self._tree))
        except (ArithmeticError, ValueError, TypeError, RecursionError, simpleeval.InvalidExpression) as error:
            cause = "the result is too large" if isinstance(error, OverflowError) else error
            raise InputError(f"{self._label} cannot be evaluated: {cause}.") from None
