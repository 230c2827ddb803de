"""Arithmetic, by walking the expression's syntax tree. Nothing that the model wrote is executed."""

import ast
import operator
from typing import Any

MAX_BITS = 4096
_OPERATIONS: dict[type, Any] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}


def calculator(expression: str) -> str:
    """Evaluate arithmetic.

    Args:
        expression: Numbers, parentheses and + - * / // % **
    """
    value = _evaluate(ast.parse(expression.strip(), mode="eval").body)
    return str(value) if isinstance(value, int) else f"{value:.15g}"


def _evaluate(node: ast.expr) -> int | float:
    match node:
        case ast.Constant(value) if isinstance(value, int | float) and not isinstance(value, bool):
            return value
        case ast.UnaryOp(op, operand) if type(op) in _OPERATIONS:
            return _OPERATIONS[type(op)](_evaluate(operand))
        case ast.BinOp(left, op, right) if type(op) in _OPERATIONS:
            a, b = _evaluate(left), _evaluate(right)
            if isinstance(op, ast.Pow) and isinstance(a, int) and abs(a) > 1 and a.bit_length() * b > MAX_BITS:
                raise ValueError("the result is too large")
            return _OPERATIONS[type(op)](a, b)
    raise ValueError("only numbers, parentheses and + - * / // % ** are allowed")
