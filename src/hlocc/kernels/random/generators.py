"""Counter-based random bits, laid out exactly as XLA lays them out."""

from math import prod

from hlocc.errors import InvalidProgramError
from hlocc.ir import Instruction, dtypes, ops
from hlocc.ir.array import (
    Array,
    apply,
    concatenate,
    iota,
    make,
    operands_of,
    pack,
    stack,
    where,
)
from hlocc.ir.dtypes import U32, U64

_THREEFRY_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_THREEFRY_PARITY = 0x1BD11BDA
_PHILOX_MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
_PHILOX_KEY_STEPS = (0x9E3779B9, 0xBB67AE85)


def _halves(x: Array) -> tuple[Array, Array]:
    return x.astype(U32), (x >> 32).astype(U32)


def _joined(low: Array, high: Array) -> Array:
    return low.astype(U64) | high.astype(U64) << 32


def threefry(k0: Array, k1: Array, a: Array, b: Array) -> tuple[Array, Array]:
    keys = (k0, k1, k0 ^ k1 ^ _THREEFRY_PARITY)
    a, b = a + k0, b + k1
    for block in range(1, 6):
        for rotation in _THREEFRY_ROTATIONS[(block - 1) % 2]:
            a = a + b
            b = a ^ (b << rotation | b >> 32 - rotation)
        a, b = a + keys[block % 3], b + (keys[(block + 1) % 3] + block)
    return a, b


def _threefry_bits(state: Array, dims: tuple[int, ...], wide: bool) -> tuple[Array, Array]:
    key, counter = state[0], state[1]
    if wide:
        count = prod(dims)
        bits = _joined(*threefry(*_halves(key), *_halves(counter + iota([count], 0, U64))))
    else:
        # The two words of a block are neighbours along the first even axis, or else the longest.
        full = dims or (1,)
        axis = next((a for a, n in enumerate(full) if n % 2 == 0), full.index(max(full)))
        outer, pairs, inner = prod(full[:axis]), (full[axis] + 1) // 2, prod(full[axis + 1 :])
        count = outer * pairs * inner
        words = threefry(
            *_halves(key), *_halves(counter + iota([count], 0, U64).reshape([outer, pairs, 1, inner]))
        )
        bits = concatenate(words, 2).reshape([outer, 2 * pairs, inner])[:, : full[axis]]
    return concatenate([key[None], (counter + count)[None], state[2:]], 0), bits.reshape(dims)


def _philox_bits(state: Array, dims: tuple[int, ...], wide: bool) -> tuple[Array, Array]:
    # A state of two words has no room for the counter's upper half, and the key stands in.
    key, low, high = state[0], state[1], state[2 % state.size]
    blocks = -(-prod(dims) // (2 if wide else 4))

    def advanced(steps: Array | int) -> tuple[Array, Array]:
        return low + steps, high + (low + steps < low).astype(U64)

    (a, b), (c, d) = map(_halves, advanced(iota([blocks], 0, U64)))
    k0, k1 = _halves(key)
    for _ in range(10):
        (low0, high0), (low1, high1) = (
            _halves(x.astype(U64) * m) for x, m in zip((a, c), _PHILOX_MULTIPLIERS)
        )
        a, b, c, d = high1 ^ b ^ k0, low1, high0 ^ d ^ k1, low0
        k0, k1 = k0 + _PHILOX_KEY_STEPS[0], k1 + _PHILOX_KEY_STEPS[1]
    bits = stack([_joined(a, b), _joined(c, d)] if wide else [a, b, c, d])
    return stack([key, *advanced(blocks)][: state.size]), bits.reshape([bits.size])[: prod(dims)].reshape(
        dims
    )


def rng_bit_generator(inst: Instruction) -> Array:
    state, results = Array(inst.operands[0]), inst.shape.leaves()
    if state.dtype is not U64 or state.dims not in ((2,), (3,)) or results[:-1] != [state.inst.shape]:
        raise InvalidProgramError("the state must be u64[2] or u64[3], and the result a state and an array")
    dtype = results[1].dtype
    if not (dtype.is_float or dtype.is_integer) or dtype.bits < 8:
        raise InvalidProgramError(f"cannot generate bits of type {dtype}")
    generate = _threefry_bits if inst.op_as(ops.RngBitGenerator).algorithm == "three_fry" else _philox_bits
    state, bits = generate(state, results[1].dims, dtype.bits == 64)
    return pack([state, bits.astype(dtypes.unsigned(dtype.bits)).view(dtype)])


def fresh_bits(dims: tuple[int, ...]) -> Array:
    """u64 from the next stretch of the program's one stream."""
    state = make(ops.RngGetAndUpdateState(prod(dims)))
    return _threefry_bits(stack([state[1], state[0]]), dims, wide=True)[1]


def rng(inst: Instruction) -> Array:
    a, b = operands_of(inst)
    dtype = inst.dtype
    if dtype.is_complex:
        raise InvalidProgramError(f"cannot draw numbers of type {dtype}")
    bits = fresh_bits(inst.dims)
    if not dtype.is_float:
        return (a.astype(U64) + bits % (b.astype(U64) - a.astype(U64))).astype(dtype)
    working = dtypes.F64 if dtype is dtypes.F64 else dtypes.F32
    normal = inst.op_as(ops.Rng).distribution == "normal"
    digits = (working if normal else dtype).finfo.nmant
    steps = (bits >> 64 - digits).astype(working)
    if normal:
        gauss = apply("erf-inv", (steps + 0.5) * 2.0 ** (1 - digits) - 1) * 2**0.5
        return (a.astype(working) + b.astype(working) * gauss).astype(dtype)
    value = (a.astype(working) + (b.astype(working) - a.astype(working)) * (steps * 2.0**-digits)).astype(
        dtype
    )
    return where(value < b, value, a)
