"""Random numbers. Each element is Threefry of the call's seed, the op's number and the element's position."""

import math
from collections.abc import Sequence
from typing import Any

from hlocc.errors import UnsupportedError
from hlocc.ir import DType, array, build, dtypes, ops
from hlocc.ir.array import Array, iota, make, where
from hlocc.kernels.random.generators import threefry
from hlocc.pytorch.lowerings.reductions import searchsorted, sorting_order, topk
from hlocc.pytorch.lowerings.table import Call, Operand, cast, lowers, widened, working_type


def _words(call: Call, dims: Sequence[int]) -> tuple[Array, Array]:
    """Two fresh u32 for each element."""
    if call.node.kwargs.get("generator") is not None:
        raise UnsupportedError("it has a generator of its own")
    if math.prod(dims) > 2**32:
        raise UnsupportedError("it draws more than 2^32 numbers")
    effects, positions = call.effects, iota([math.prod(dims)], 0, dtypes.U32).reshape(dims)
    effects.draws += 1
    return threefry(effects.seed[0], effects.seed[1], positions, array.full((), effects.draws, dtypes.U32))


def _bits(call: Call, dims: Sequence[int]) -> Array:
    low, high = _words(call, dims)
    return low.astype(dtypes.U64) | high.astype(dtypes.U64) << 32


def _uniform(call: Call, dtype: DType, dims: Sequence[int] | None = None) -> Array:
    """In [0, 1), with no more digits than `dtype` has, so that rounding cannot give 1."""
    if not dtype.is_float:
        raise UnsupportedError(f"it draws {dtype}")
    dims = call.out.dims if dims is None else dims
    bits = _bits(call, dims) if dtype is dtypes.F64 else _words(call, dims)[0]
    digits = dtype.finfo.nmant + 1
    return (bits >> bits.dtype.bits - digits).astype(working_type(dtype)) * 2.0**-digits


@lowers("rand rand_like")
def rand(call: Call, *_: Any, **__: Any) -> Array:
    return _uniform(call, call.out.dtype)


@lowers("uniform")
def uniform(call: Call, _: Array, low: float = 0, high: float = 1, **__: Any) -> Array:
    drawn = cast(low + (high - low) * rand(call), call.out.dtype)
    return where(drawn < high, drawn, low)


@lowers("randn randn_like")
def randn(call: Call, *_: Any, **__: Any) -> Array:
    """The Box-Muller transform."""
    radius, turn = (_uniform(call, working_type(call.out.dtype)) for _ in range(2))
    return array.sqrt(-2 * array.log1p(-radius)) * array.cos(2 * math.pi * turn)


@lowers("normal_functional")
def normal_like(call: Call, _: Array, mean: Operand = 0, std: Operand = 1, **__: Any) -> Array:
    return normal(call, mean, std)


@lowers("normal")
def normal(call: Call, mean: Operand, std: Operand = 1, *_: Any, **__: Any) -> Array:
    noise = randn(call)
    if isinstance(std, Array):
        call.require(std >= 0, RuntimeError, "a standard deviation is negative")
    return cast(mean, noise.dtype) + cast(std, noise.dtype) * noise


@lowers("randint randint_like")
def randint(call: Call, *args: Any, **_: Any) -> Array:
    if sum(isinstance(x, Array) for x in args) > 1:
        raise UnsupportedError("its bound is a tensor")
    low, high = [0, *(x for x in args if isinstance(x, int))][-2:]
    return (_bits(call, call.out.dims) % (high - low)).astype(dtypes.S64) + low


@lowers("randperm")
def randperm(call: Call, *_: Any, **__: Any) -> Array:
    return sorting_order(_bits(call, call.out.dims), 0)


@lowers("bernoulli")
def bernoulli(call: Call, x: Array, chance: Operand | None = None, **_: Any) -> Array:
    chance = x if chance is None else chance
    if isinstance(chance, Array):
        call.require((chance >= 0) & (chance <= 1), RuntimeError, "a probability is not between 0 and 1")
    return _uniform(call, dtypes.F32) < cast(chance, dtypes.F32)


@lowers("multinomial")
def multinomial(call: Call, weights: Array, count: int, replacement: bool = False, **_: Any) -> Array:
    """Without replacement, the winners of a race of exponential waits. With it, a search in the running sums."""
    is_valid = (weights >= 0) & array.is_finite(weights) & (widened(weights).sum(-1, keepdims=True) > 0)
    call.require(is_valid, RuntimeError, "a probability is negative or not finite, or all are zero")
    weights = weights.astype(dtypes.F64)
    if replacement and count > 1:
        # A parallel sum need not rise, nor stand still at a weight of zero.
        sums = where(weights > 0, weights.cumsum(-1), 0)
        sums = make(
            ops.Scan(sums.rank - 1, to_apply=build.combiner("maximum", sums.dtype)),
            sums,
            array.full((), 0, sums.dtype),
        )
        return searchsorted(call, sums, _uniform(call, sums.dtype) * sums[..., -1:], right=True)
    waits = -array.log1p(-_uniform(call, weights.dtype, weights.dims))
    return topk(call, where(weights > 0, weights / waits, -1), count)[1]


@lowers("native_dropout")
def dropout(call: Call, x: Array, chance: float, train: bool | None) -> list[Array]:
    if train is False:
        return [x, array.full(x.dims, True, dtypes.PRED)]
    kept = _uniform(call, dtypes.F32) >= chance
    return [widened(x) * kept.astype(working_type(x.dtype)) * (1 / (1 - chance) if chance < 1 else 0), kept]
