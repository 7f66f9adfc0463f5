"""`rng-bit-generator`: the Threefry and Philox counter-based generators, laid out as XLA lays them out."""

import math

import numpy as np

from hlocc.interpreter.values import NDArray, Value, from_bits
from hlocc.intmath import ceil_div
from hlocc.ir import Instruction, ops

_LOW = 0xFFFFFFFF
_THREEFRY_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_THREEFRY_PARITY = 0x1BD11BDA
_PHILOX_MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
_PHILOX_KEY_STEPS = (0x9E3779B9, 0xBB67AE85)


def threefry(low_key: NDArray, high_key: NDArray, x: NDArray, y: NDArray) -> tuple[NDArray, NDArray]:
    """Applies Threefry-2x32 with 20 rounds to u32 arrays."""
    keys = [low_key, high_key, low_key ^ high_key ^ _THREEFRY_PARITY]
    x, y = x + keys[0], y + keys[1]
    for block in range(1, 6):
        for rotation in _THREEFRY_ROTATIONS[(block - 1) % 2]:
            x = x + y
            y = (y << rotation | y >> 32 - rotation) ^ x
        x, y = x + keys[block % 3], y + keys[(block + 1) % 3] + block
    return x, y


def _threefry(key: int, counter: int, count: int) -> list[NDArray]:
    """Returns two 32-bit words for each of `count` counters."""
    counters = np.arange(count, dtype=np.uint64) + np.uint64(counter)
    halves = (
        np.asarray(x >> shift & _LOW, np.uint32) for x in (np.uint64(key), counters) for shift in (0, 32)
    )
    return [words.astype(np.uint64) for words in threefry(*halves)]


def _philox(key: int, low: int, high: int, count: int) -> list[NDArray]:
    """Returns four 32-bit words for each of `count` 128-bit counters."""
    lows = np.arange(count, dtype=np.uint64) + np.uint64(low)
    highs = np.uint64(high) + (lows < low)
    x = [lows & _LOW, lows >> 32, highs & _LOW, highs >> 32]
    keys = [key & _LOW, key >> 32]
    for _ in range(10):
        first, second = x[0] * _PHILOX_MULTIPLIERS[0], x[2] * _PHILOX_MULTIPLIERS[1]
        x = [second >> 32 ^ x[1] ^ keys[0], second & _LOW, first >> 32 ^ x[3] ^ keys[1], first & _LOW]
        keys = [(k + step) & _LOW for k, step in zip(keys, _PHILOX_KEY_STEPS)]
    return x


def _threefry_array(state: list[int], dims: tuple[int, ...], wide: bool) -> tuple[list[int], NDArray]:
    if wide:
        count = math.prod(dims)
        low, high = _threefry(state[0], state[1], count)
        bits = low | high << 32
    else:
        # A counter's two words are neighbours along the first even axis, or else the longest.
        dims = dims or (1,)
        axis = next((a for a, size in enumerate(dims) if size % 2 == 0), dims.index(max(dims)))
        before, half, after = math.prod(dims[:axis]), ceil_div(dims[axis], 2), math.prod(dims[axis + 1 :])
        count = before * half * after
        pairs = np.stack(
            [words.reshape(before, half, after) for words in _threefry(state[0], state[1], count)], 2
        )
        bits = pairs.reshape(before, 2 * half, after)[:, : dims[axis]]
    return [state[0], (state[1] + count) % 2**64, *state[2:]], bits


def _philox_array(state: list[int], dims: tuple[int, ...], wide: bool) -> tuple[list[int], NDArray]:
    size = math.prod(dims)
    count = ceil_div(size, 2 if wide else 4)
    key, low, high = state[0], state[1], state[2 % len(state)]
    words = np.stack(_philox(key, low, high, count), -1).reshape(-1)
    bits = words[0::2] | words[1::2] << 32 if wide else words
    counter = (high << 64 | low) + count
    return [key, counter % 2**64, (counter >> 64) % 2**64][: len(state)], bits[:size]


def generate_bits(inst: Instruction, state: NDArray) -> Value:
    result = inst.shape.elements[1]
    generate = _threefry_array if inst.op_as(ops.RngBitGenerator).algorithm == "three_fry" else _philox_array
    words = np.ascontiguousarray(state).view(np.uint64).reshape(-1).tolist()
    after, bits = generate(words, result.dims, result.dtype.bits == 64)
    next_state = np.array(after, np.uint64).view(state.dtype).reshape(state.shape)
    return next_state, from_bits(bits.reshape(result.dims), result.dtype)
