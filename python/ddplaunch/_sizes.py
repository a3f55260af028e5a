"""Sizes that depend on the inputs, as the expressions that the file holds."""

from collections.abc import Sequence
from typing import Any

import sympy
import torch
from torch import Tensor

from ddplaunch import _compat
from ddplaunch._errors import ExportError

Expression = int | float | list[Any]
# By the name of SymPy's or PyTorch's class. worker/compiled/expression.cpp evaluates these.
OPERATORS = {
    "add": ["Add"],
    "mul": ["Mul"],
    "pow": ["Pow", "PowByNatural", "FloatPow"],
    "div": ["IntTrueDiv", "FloatTrueDiv"],
    "floordiv": ["FloorDiv", "CleanDiv"],
    "mod": ["Mod", "PythonMod"],
    "max": ["Max"],
    "min": ["Min"],
    "floor": ["floor", "FloorToInt"],
    "ceil": ["ceiling", "CeilToInt"],
    "trunc": ["TruncToInt", "TruncToFloat"],
    "eq": ["Equality"],
    "ne": ["Unequality"],
    "lt": ["StrictLessThan"],
    "le": ["LessThan"],
    "gt": ["StrictGreaterThan"],
    "ge": ["GreaterThan"],
    "and": ["And"],
    "or": ["Or"],
    "not": ["Not"],
}
OPERATOR_OF_CLASS = {name: operator for operator, names in OPERATORS.items() for name in names}


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


class Sizes:
    """The inputs' dynamic dimensions in one trace. In the file, number i is ["size", i]."""

    def __init__(self, dynamic: Sequence[tuple[str, int]], values: Sequence[int]) -> None:
        self.dynamic = dynamic
        self.values = values  # SymInts.
        self.number_of: dict[sympy.Symbol, int] = {}
        for number, value in enumerate(values):
            if isinstance(symbol := _compat.expression_of(value), sympy.Symbol):
                self.number_of.setdefault(symbol, number)
        self.require_dynamic()

    def name(self, number: int) -> str:
        return "{}.size({})".format(*self.dynamic[number])

    def require_dynamic(self) -> None:
        for number, value in enumerate(self.values):
            if (fixed := _compat.expression_of(value)).is_number:
                name, dim = self.dynamic[number]
                raise ExportError(
                    f"dimension {dim} of input '{name}' is dynamic, but the model works only if it "
                    f"is {fixed}. Leave it out of dynamic_dims, or look for len(), int() or a "
                    "Python loop over that size."
                )

    def encode(self, expression: sympy.Basic) -> Expression:
        if expression in self.number_of:
            return ["size", self.number_of[expression]]
        if expression.is_number:
            return int(expression) if expression.is_Integer else float(expression)
        kind = type(expression).__name__
        if kind == "ToFloat":
            return self.encode(expression.args[0])
        if kind not in OPERATOR_OF_CLASS:
            raise ExportError(
                f"the model computes a size as {self.text(expression)}, which the file cannot "
                "express. Leave those dimensions out of dynamic_dims."
            )
        return [OPERATOR_OF_CLASS[kind], *map(self.encode, expression.args)]

    def text(self, expression: sympy.Basic) -> str:
        names = {symbol: sympy.Symbol(self.name(n)) for symbol, n in self.number_of.items()}
        with sympy.evaluate(False):
            named = expression.xreplace(names)
        if isinstance(named, sympy.Rel):
            return f"{named.lhs} {named.rel_op} {named.rhs}"
        return str(named)

    def layout(self, tensor: Tensor) -> dict[str, object]:
        return {
            "dtype": dtype_name(tensor.dtype),
            "shape": [self.encode(_compat.expression_of(size)) for size in tensor.shape],
            "strides": [self.encode(_compat.expression_of(step)) for step in tensor.stride()],
        }

    def conditions(self, assumptions: Sequence[sympy.Basic]) -> dict[str, Expression]:
        """What the inputs' sizes must satisfy, by its text. Call it after the last compilation."""
        self.require_dynamic()
        found: dict[str, Expression] = {}
        for number, value in enumerate(self.values):
            expression = _compat.expression_of(value)
            if self.number_of.get(expression) != number:
                text = f"{self.name(number)} == {self.text(expression)}"
                found[text] = ["eq", ["size", number], self.encode(expression)]
        return found | {self.text(each): self.encode(each) for each in assumptions}
