"""Describes a product to cuBLASLt or hipBLASLt, which compute `activation(alpha * A B + beta * C + bias)`."""

import math
from typing import Any, NamedTuple

from hlocc.ir import Computation, DType, Instruction, dtypes
from hlocc.kernels.matmul.problem import Problem, View

LIBRARY = "blas_lt"
_MOST_WORKSPACE_BYTES = 12 << 20
_SHORTEST_PART = 128  # terms

# A polynomial maps the sorted factors of each term to its coefficient. A factor is a parameter's number,
# or `_TANH`.
Polynomial = dict[tuple[int, ...], float]
_TANH = -1
_GELU_SCALE = math.sqrt(2 / math.pi)


class _Form(NamedTuple):
    terms: Polynomial  # linear in the parameters
    activation: str | None = None


def library_settings(problem: Problem, epilogue: Computation | None) -> dict[str, Any] | None:
    """The handler's configuration, or None if the library cannot do this. The result's rows must be contiguous."""
    dtype, result = problem.factor_type, problem.result
    if len(problem.batch) > 1 or max(problem.m, problem.n, problem.k, problem.batches) >= 2**31:
        return None
    if not dtype.is_float or dtype.is_narrow or result.dtype not in (dtype, problem.sum_type):
        return None
    form = _Form({(0,): 1.0}) if epilogue is None else _recognize(epilogue)
    if form is None or (0,) not in form.terms:
        return None
    # The library is column-major, so it computes the transposed product, with the factors exchanged.
    a, b = _matrix(problem.rhs, problem.k, problem.n), _matrix(problem.lhs, problem.m, problem.k)
    d = _matrix(result, problem.m, problem.n)
    if a is None or b is None or d is None or d["transposed"]:
        return None
    settings: dict[str, Any] = {
        **{"m": problem.n, "n": problem.m, "k": problem.k, "batches": problem.batches},
        **{"a": a | {"argument": 1}, "b": b | {"argument": 0}, "c": None, "bias": None},
        **{"d": d | {"argument": 2 + len(problem.extras)}, "alpha": form.terms[0,], "beta": 0.0},
        "activation": form.activation,
        "tf32": dtype is dtypes.F32 and not problem.exact,
        "workspace_bytes": _workspace_bytes(problem),
    }
    for number, view in enumerate(problem.extras, start=1):
        weight, matrix = form.terms.get((number,)), _matrix(view, problem.m, problem.n)
        is_bias = weight == 1 and view.column == 1 and not any((view.row, view.offset, *view.batch))
        if not weight or view.dtype is not result.dtype:
            return None
        if is_bias and not settings["bias"]:
            settings["bias"] = {"argument": number + 1}
        elif matrix and not matrix["transposed"] and not settings["c"]:
            settings["c"], settings["beta"] = matrix | {"argument": number + 1}, weight
        else:
            return None
    return settings


def _workspace_bytes(problem: Problem) -> int:
    """Room for the parts of a split sum."""
    parts = max(8, problem.k // _SHORTEST_PART)
    part_bytes = problem.batches * problem.m * problem.n * problem.sum_type.itemsize
    return min(_MOST_WORKSPACE_BYTES, parts * part_bytes + 4096)


def _matrix(view: View, rows: int, columns: int) -> dict[str, Any] | None:
    transposed = view.column != 1
    unit, pitch, length = (view.row, view.column, rows) if transposed else (view.column, view.row, columns)
    if unit != 1 or not length <= pitch < 2**31:
        return None
    return {
        "type": view.dtype.name,
        "transposed": transposed,
        "pitch": pitch,
        "batch_stride": sum(view.batch),
        "offset_bytes": view.offset * view.dtype.itemsize,
    }


def _recognize(epilogue: Computation) -> _Form | None:
    """Multiplies the function out, so that the order in which it was written does not matter."""
    if len(epilogue.results) > 1:
        return None
    result = epilogue.results[0]
    while result.opcode == "convert":
        result = result.operands[0]
    tanh = next((inst for inst in epilogue.instructions if inst.opcode == "tanh"), None)
    if tanh is None:
        terms = _expand(epilogue, result, {p: {(n,): 1.0} for n, p in enumerate(epilogue.parameters)})
        return _Form(terms) if terms and _is_linear(terms) else None
    for x in epilogue.instructions:
        if _is_gelu(epilogue, x, tanh, result):
            terms = _expand(epilogue, x, {p: {(n,): 1.0} for n, p in enumerate(epilogue.parameters)})
            return _Form(terms, "gelu") if terms and _is_linear(terms) else None
    return None


def _is_linear(terms: Polynomial) -> bool:
    return all(len(factors) == 1 and weight and math.isfinite(weight) for factors, weight in terms.items())


def _is_gelu(epilogue: Computation, x: Instruction, tanh: Instruction, result: Instruction) -> bool:
    inner = _expand(epilogue, tanh.operands[0], {x: {(0,): 1.0}})
    outer = _expand(epilogue, result, {x: {(0,): 1.0}, tanh: {(_TANH,): 1.0}})
    wanted = {(0,): _GELU_SCALE, (0, 0, 0): _GELU_SCALE * 0.044715}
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
        if inst.opcode == "constant" and inst.dtype.is_float:
            known[inst] = {(): float(inst.attrs["literal"].array)}
        elif inst.opcode == "convert" and inst.operands[0].dtype.is_float:
            known[inst] = args[0]
        elif inst.opcode == "negate":
            known[inst] = _product(args[0], {(): -1.0})
        elif inst.opcode in ("add", "subtract"):
            second = _product(args[1], {(): 1.0 if inst.opcode == "add" else -1.0})
            known[inst] = {term: args[0].get(term, 0) + second.get(term, 0) for term in args[0] | second}
        elif inst.opcode == "multiply" and len(args[0]) * len(args[1]) <= 16:
            known[inst] = _product(*args)
    return known.get(goal)


def _product(x: Polynomial, y: Polynomial) -> Polynomial:
    result: Polynomial = {}
    for left, a in x.items():
        for right, b in y.items():
            term = tuple(sorted(left + right))
            result[term] = result.get(term, 0) + a * b
    return result
