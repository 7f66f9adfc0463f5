"""Decides whether cuBLASLt or hipBLASLt gets a product, and with which of its epilogues."""

import json
from collections.abc import Sequence

from hlocc.ir import dtypes
from hlocc.kernels.matmul.problem import Problem
from hlocc.kernels.matmul.select import tiling
from hlocc.kernels.matmul.select.library import LIBRARY, library_settings
from hlocc.kernels.matmul.select.lowering import Choice, Product
from hlocc.passes.context import Context

_BRIEF = 1 << 23  # multiply-adds
_SWARM, _SMALL_SIDE = 1024, 32  # so many matrices, with no more rows or columns


class Library:
    def __init__(self, context: Context) -> None:
        self._context, self._target = context, context.target
        self._answers: dict[str, bool] = {}

    def choice(self, products: Sequence[Product], is_in_loop: bool) -> Choice | None:
        """`products` are one dot with ever shorter epilogues."""
        bare = next(product for product in products if product.epilogue.function is None)
        p = bare.problem
        is_plain = p.lhs.dtype is p.rhs.dtype is p.factor_type and p.quantized is None and not p.starts
        if not self._context.options.libraries or not is_plain or self._is_beaten(p, is_in_loop):
            return None
        splits = tiling.library_splits(p, self._target)
        calls = (self._call(product, splits) for product in ([bare] if splits > 1 else products))
        return next(filter(None, calls), None)

    def _is_beaten(self, p: Problem, is_in_loop: bool) -> bool:
        """A library's smallest tiles are too large for many small matrices, and cuBLASLt's f32 kernels start
        slowly. That is worth compiling a kernel for if the product runs many times."""
        is_swarm = p.batches >= _SWARM and max(p.m, p.n) <= _SMALL_SIDE
        is_brief = p.factor_type is dtypes.F32 and p.batches * p.m * p.n * p.k <= _BRIEF
        is_slow = is_swarm or (is_brief and is_in_loop and self._target.vendor == "nvidia")
        return is_slow and tiling.has_matrix_unit(self._target, p.factor_type, p.exact)

    def _call(self, product: Product, splits: int) -> Choice | None:
        problem = product.problem.split(splits) if splits > 1 else product.problem
        settings = library_settings(problem, product.epilogue.function)
        if settings is None:
            return None
        text = json.dumps(settings)
        if text not in self._answers:
            answer = self._context.device.ask(LIBRARY, settings)
            self._answers[text] = answer is None or answer["supported"]
        return Choice((product,), LIBRARY, text, splits) if self._answers[text] else None
