"""Expressions in a model's indices, variables and parameters, evaluated elementwise."""

import ast
import functools
import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from mcstudy.errors import InputError
from mcstudy.model.expressions import Grammar, parse_expression


class _Function(NamedTuple):
    evaluate: Callable[..., Any]
    argument_count: int = 1


_FUNCTIONS = {
    **{name: _Function(getattr(np, name)) for name in ("abs", "sqrt", "exp", "log", "log2", "log10", "log1p")},
    **{name: _Function(getattr(np, name)) for name in ("sin", "cos", "floor", "ceil", "round")},
    "expit": _Function(special.expit),
    "logit": _Function(special.logit),
    "min": _Function(np.minimum, 2),
    "max": _Function(np.maximum, 2),
    "ifelse": _Function(np.where, 3),
}
_OPERATORS: dict[type[ast.AST], Callable[..., Any]] = {
    ast.Add: np.add,
    ast.Sub: np.subtract,
    ast.Mult: np.multiply,
    ast.Div: np.divide,
    ast.FloorDiv: np.floor_divide,
    ast.Mod: np.mod,
    ast.Pow: np.power,
    ast.USub: np.negative,
    ast.UAdd: np.positive,
    ast.Not: np.logical_not,
    ast.And: np.logical_and,
    ast.Or: np.logical_or,
    ast.Lt: np.less,
    ast.LtE: np.less_equal,
    ast.Gt: np.greater,
    ast.GtE: np.greater_equal,
    ast.Eq: np.equal,
    ast.NotEq: np.not_equal,
}
_GRAMMAR = Grammar(
    nodes=(ast.Compare, ast.BoolOp, *_OPERATORS),
    functions=_FUNCTIONS,
    description="+ - * / // % **, comparisons, and, or, not, and functions such as sqrt",
)


def _evaluate_node(node: ast.expr, values: Mapping[str, Any]) -> Any:
    def evaluate_all(*operands: ast.expr) -> list[Any]:
        return [_evaluate_node(operand, values) for operand in operands]

    match node:
        case ast.Constant():
            result: Any = node.value
        case ast.Name():
            result = values[node.id]
        case ast.UnaryOp():
            result = _OPERATORS[type(node.op)](*evaluate_all(node.operand))
        case ast.BinOp():
            result = _OPERATORS[type(node.op)](*evaluate_all(node.left, node.right))
        case ast.BoolOp():
            result = functools.reduce(_OPERATORS[type(node.op)], evaluate_all(*node.values))
        case ast.Compare():
            pairs = itertools.pairwise(evaluate_all(node.left, *node.comparators))
            comparisons = (_OPERATORS[type(operator)](*pair) for operator, pair in zip(node.ops, pairs, strict=True))
            result = functools.reduce(np.logical_and, comparisons)
        case _:
            assert isinstance(node, ast.Call)
            result = _FUNCTIONS[ast.unparse(node.func)].evaluate(*evaluate_all(*node.args))
    return np.asanyarray(result, np.float64)


@dataclass(frozen=True)
class ArrayExpression:
    """An expression in which a comparison gives 0 or 1. Two are equal if their normalized `text` is."""

    text: str
    names: tuple[str, ...] = field(compare=False)
    tree: ast.expr = field(compare=False, repr=False)

    @property
    def is_name(self) -> bool:
        """Whether the expression is one name."""
        return isinstance(self.tree, ast.Name)

    def evaluate(self, values: Mapping[str, Any]) -> Any:
        """Evaluate the expression, as floats. `values` has a number or an array for each of `names`."""
        if isinstance(self.tree, ast.Name):
            return np.asanyarray(values[self.text], np.float64)
        with np.errstate(all="ignore"):
            return _evaluate_node(self.tree, values)


def parse_array_expression(key: str, text: str) -> ArrayExpression:
    """Parse `text`, the value of the setting `key`, or raise `InputError`."""
    tree, names = parse_expression(key, text, _GRAMMAR)
    for node in ast.walk(tree):
        if isinstance(node, ast.Constant) and not abs(node.value) < 1e300:  # type: ignore[arg-type]
            raise InputError(f'{key} = "{text:.60}" contains a number that is too large.')
        if isinstance(node, ast.Call):
            name = ast.unparse(node.func)
            if len(node.args) != (count := _FUNCTIONS[name].argument_count):
                raise InputError(f'{key} = "{text:.60}": {name} takes {count} argument(s), got {len(node.args)}.')
    return ArrayExpression(text=ast.unparse(tree), names=names, tree=tree)
