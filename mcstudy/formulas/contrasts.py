"""Linear combinations of coefficients, from [model.contrasts]."""

import ast
import math

from mcstudy.errors import InputError
from mcstudy.formulas.array_expressions import parse_array_expression


def _compute_degree(node: ast.expr) -> float:
    """Return the degree of `node` as a homogeneous polynomial in its names, or NaN if it is not one."""
    match node:
        case ast.Name():
            return 1
        case ast.UnaryOp(op=ast.USub() | ast.UAdd()):
            return _compute_degree(node.operand)
        case ast.BinOp(op=ast.Add() | ast.Sub()):
            degree = _compute_degree(node.left)
            return degree if degree == _compute_degree(node.right) else math.nan
        case ast.BinOp(op=ast.Mult()):
            return _compute_degree(node.left) + _compute_degree(node.right)
        case ast.BinOp(op=ast.Div()) if _compute_degree(node.right) == 0:
            return _compute_degree(node.left)
    functions = [call.func for call in ast.walk(node) if isinstance(call, ast.Call)]
    has_names = any(isinstance(child, ast.Name) and child not in functions for child in ast.walk(node))
    return math.nan if has_names else 0


def parse_contrast(name: str, text: object) -> dict[str, float]:
    """Return the weight of each coefficient in `text`, the definition of the contrast `name`."""
    key = f"model.contrasts.{name}"
    expression = parse_array_expression(key, str(text))
    if _compute_degree(expression.tree) == 1:
        zeros = dict.fromkeys(expression.names, 0.0)
        weights = {coefficient: float(expression.evaluate(zeros | {coefficient: 1.0})) for coefficient in zeros}
        if all(map(math.isfinite, weights.values())) and any(weights.values()):
            return weights
    raise InputError(
        f'{key} = "{text!s:.60}" must be a sum of coefficients times numbers, as in "b_arm + 9 * b_arm_time". '
        "To test it against a constant, use null_values."
    )
