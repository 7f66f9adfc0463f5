"""Reads back the attributes of internal ops, which the printer writes as Python expressions in quotes."""

import ast
import dataclasses
import math
import typing
from typing import Any

from hlocc.ir import dtypes

_NAMES = {**dtypes.BY_NAME, "inf": math.inf, "nan": math.nan}


def read_record(text: str, op_class: type) -> Any:
    """Returns the value of `text`, which may call only the record classes that the op's attributes are made of."""
    classes: dict[str, Any] = {}
    pending: list[Any] = [op_class]
    while pending:
        kind = pending.pop()
        pending += typing.get_args(kind)
        if (hasattr(kind, "_fields") or dataclasses.is_dataclass(kind)) and kind.__name__ not in classes:
            classes[kind.__name__] = kind
            pending += [part for part in typing.get_type_hints(kind).values() if part is not dtypes.DType]

    def value(node: ast.expr) -> Any:
        match node:
            case ast.Call(ast.Name(name), [], keywords):
                return classes[name](**{str(keyword.arg): value(keyword.value) for keyword in keywords})
            case ast.Tuple(elements):
                return tuple(map(value, elements))
            case ast.UnaryOp(ast.USub(), operand):
                return -value(operand)
            case ast.Name(name):
                return _NAMES[name]
        return ast.literal_eval(node)

    try:
        return value(ast.parse(text, mode="eval").body)
    except (SyntaxError, KeyError, MemoryError) as error:
        raise ValueError(text) from error
