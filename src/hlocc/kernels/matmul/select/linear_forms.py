"""Recognizes the epilogues that a BLAS library has: a weighted sum, perhaps followed by GELU."""

import math
from typing import NamedTuple

from hlocc.ir import Computation, DType, Instruction, dtypes, ops
from hlocc.ir.graph import users_of

# A polynomial maps the sorted factors of each term to its coefficient. A factor is a parameter's number,
# or `_TANH`.
Polynomial = dict[tuple[int, ...], float]
_TANH = -1
_GELU_SCALE, _GELU_CUBIC = math.sqrt(2 / math.pi), 0.044715
_MAX_TERMS = 16


class LinearForm(NamedTuple):
    weights: tuple[float, ...]  # of the product, and of each other input
    activation: str | None = None


def linear_form(epilogue: Computation | None) -> LinearForm | None:
    """The epilogue's form, if it has one. It is multiplied out, so the order of its ops does not matter."""
    if epilogue is None:
        return LinearForm((1.0,))
    result, *others = epilogue.results
    if others:
        return None
    while result.opcode == "convert":
        result = result.operands[0]
    linear: Instruction | None = result
    if tanh := next((inst for inst in epilogue.instructions if inst.opcode == "tanh"), None):
        # GELU reads its argument at least twice: inside the tanh, and outside it.
        shared = (x for x, users in users_of(epilogue).items() if len(users) > 1)
        linear = next((x for x in shared if _is_gelu(epilogue, x, tanh, result)), None)
    if linear is None:
        return None
    terms = _expand(epilogue, linear, {p: {(n,): 1.0} for n, p in enumerate(epilogue.parameters)}) or {}
    weights = tuple(terms.get((n,), 0.0) for n in range(len(epilogue.parameters)))
    is_linear = len(terms) == len(weights) and all(weight and math.isfinite(weight) for weight in weights)
    return LinearForm(weights, "gelu" if tanh else None) if is_linear else None


def _is_gelu(epilogue: Computation, x: Instruction, tanh: Instruction, result: Instruction) -> bool:
    inner = _expand(epilogue, tanh.operands[0], {x: {(0,): 1.0}})
    outer = _expand(epilogue, result, {x: {(0,): 1.0}, tanh: {(_TANH,): 1.0}})
    wanted = {(0,): _GELU_SCALE, (0, 0, 0): _GELU_SCALE * _GELU_CUBIC}
    return (
        outer == {(0,): 0.5, (_TANH, 0): 0.5}
        and inner is not None
        and inner.keys() == wanted.keys()
        and all(math.isclose(inner[term], wanted[term], rel_tol=_spacing(tanh.dtype)) for term in wanted)
    )


def _spacing(dtype: DType) -> float:
    """How far a product of two constants can be off once each is rounded to the type."""
    return {dtypes.BF16: 2.0**-7, dtypes.F16: 2.0**-10}.get(dtype, 2.0**-22)


def _expand(
    epilogue: Computation, goal: Instruction, known: dict[Instruction, Polynomial]
) -> Polynomial | None:
    for inst in epilogue.instructions:
        if inst in known or not all(x in known for x in inst.operands):
            continue
        args = [known[x] for x in inst.operands]
        if isinstance(inst.op, ops.Constant) and inst.dtype.is_float:
            known[inst] = {(): float(inst.op.literal.array)}
        elif inst.opcode == "convert" and inst.operands[0].dtype.is_float:
            known[inst] = args[0]
        elif inst.opcode == "negate":
            known[inst] = _product(args[0], {(): -1.0})
        elif inst.opcode in ("add", "subtract"):
            second = _product(args[1], {(): 1.0 if inst.opcode == "add" else -1.0})
            known[inst] = {term: args[0].get(term, 0) + second.get(term, 0) for term in args[0] | second}
        elif inst.opcode == "multiply" and len(args[0]) * len(args[1]) <= _MAX_TERMS:
            known[inst] = _product(*args)
    return known.get(goal)


def _product(x: Polynomial, y: Polynomial) -> Polynomial:
    result: Polynomial = {}
    for left, a in x.items():
        for right, b in y.items():
            term = tuple(sorted(left + right))
            result[term] = result.get(term, 0) + a * b
    return result
