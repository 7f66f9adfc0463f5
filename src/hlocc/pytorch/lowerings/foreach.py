"""The optimizers' `_foreach_` ops, each of which applies another op's lowering to lists of tensors."""

import functools
from dataclasses import replace
from typing import Any

import torch

from hlocc.ir.array import Array
from hlocc.pytorch.lowerings import elementwise, movement, reductions  # noqa: F401
from hlocc.pytorch.lowerings.table import LOWERINGS, Call, Lowering, lowers

_PREFIX = "aten::_foreach_"
_OTHER_NAMES = {"norm": "linalg_vector_norm", "max": "amax"}


def _for_each(lowering: Lowering, call: Call, *args: Any, **kwargs: Any) -> list[Any]:
    def argument(given: Any, number: int) -> Any:
        """A list, or a vector of factors, has an entry for each tensor. Anything else is shared."""
        is_vector = isinstance(given, Array) and given.size == len(call.results) and given.rank == 1
        return given[number] if isinstance(given, list) or is_vector else given

    return [
        lowering(replace(call, results=[spec]), *(argument(x, number) for x in args), **kwargs)
        for number, spec in enumerate(call.results)
    ]


for _op in torch._C._dispatch_get_all_op_names():
    if _op.startswith(_PREFIX):
        _name = _op.removeprefix(_PREFIX).partition(".")[0]
        if _single := LOWERINGS.get(f"aten.{_OTHER_NAMES.get(_name, _name)}"):
            lowers(f"_foreach_{_name}")(functools.partial(_for_each, _single))
