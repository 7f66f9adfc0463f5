"""The elements of constants, in either syntax."""

import itertools
import re
import zlib

import numpy as np

from hlocc.errors import ParseError, UnsupportedError
from hlocc.frontend import limits
from hlocc.ir import DType, Instruction, Shape, build, dtypes, ops

_ELEMENT = re.compile(r"-?nan\(0x[0-9a-fA-F]+\)|[^\s,()\[\]{}]+")
_COMMENT = re.compile(r"/\*.*?\*/|//[^\n]*", re.DOTALL)
_HLO_SHAPE = re.compile(r"[a-z]\w*\[[\d,]*\](?:\{[\d,]*\}(?=\s*\{))?")
_TRUTH = {"true": True, "false": False, "1": True, "-1": True, "0": False}


def from_text(text: str, shape: Shape, splat: bool, signless: bool = False) -> np.ndarray:
    """Returns the array that `text` lists, or a scalar if it is a `splat`: one value for all the elements."""
    words = _ELEMENT.findall(_COMMENT.sub(" ", text) if "/" in text else text)
    parts = 2 if shape.dtype.is_complex else 1
    expected = 1 if splat and (words or shape.size) else shape.size
    if len(words) != expected * parts:
        raise ParseError(f"a constant of type {shape} has {len(words) // parts} element(s)")
    try:
        values = _elements(words, dtypes.real_part(shape.dtype), signless).view(shape.dtype.numpy)
    except (ValueError, KeyError, OverflowError) as error:
        raise ParseError(f"a constant holds a value that is not of type {shape.dtype}: {error}") from None
    return values.reshape(() if splat and words else shape.dims)


def _elements(words: list[str], dtype: DType, signless: bool) -> np.ndarray:
    if dtype is dtypes.PRED:
        return np.array([_TRUTH[word] for word in words], np.bool_)
    if dtype.is_integer:
        numbers = [int(word, 16 if "x" in word else 10) for word in words]
        for number in (min(numbers, default=0), max(numbers, default=0)):
            # MLIR's integers have no sign, so i8 may hold 255.
            low, high = dtype.integer_range
            if not low <= number <= ((1 << dtype.bits) - 1 if signless else high):
                raise ValueError(number)
        return np.array([number % 2**64 for number in numbers], np.uint64).astype(dtype.numpy)
    with np.errstate(all="ignore"):
        values = np.array([0.0 if "x" in word else float(word) for word in words]).astype(dtype.numpy)
    bits = values.view(f"u{dtype.itemsize}")
    for place, word in enumerate(words):
        if "x" in word:
            bits[place] = _nan_bits(word, dtype) if "nan" in word else int(word, 16)
    return values


def _nan_bits(word: str, dtype: DType) -> int:
    """Returns the bits of a NaN that HLO writes with a payload, as `nan(0x1)`."""
    infinity = int(np.array(np.inf).astype(dtype.numpy).view(f"u{dtype.itemsize}"))
    return word.startswith("-") << dtype.bits - 1 | infinity | int(word[word.index("(") + 1 : -1], 16)


def from_hex(digits: str, shape: Shape) -> np.ndarray:
    """Returns the array whose little-endian bytes these are, or a scalar if they are those of one element."""
    dtype = shape.dtype
    try:
        data: np.ndarray = np.frombuffer(bytes.fromhex(digits), np.uint8)
    except ValueError:
        raise ParseError("a constant holds a character that is not a hexadecimal digit") from None
    if dtype is dtypes.PRED and data.size != shape.size:
        if data.size == 1 and data[0] in (0, 255):
            return np.array(bool(data[0]))
        if data.size == (shape.size + 7) // 8:  # older MLIR packs eight to a byte
            data = np.unpackbits(data, count=shape.size, bitorder="little")
    if data.size not in (dtype.itemsize, shape.nbytes):
        raise ParseError(f"a constant of type {shape} has {data.size} bytes")
    if dtype.bits < 8:
        data = data & np.uint8((1 << dtype.bits) - 1)
    return data.view(dtype.numpy).reshape(shape.dims if data.size == shape.nbytes else ())


def made_up(shape: Shape, name: str) -> np.ndarray:
    """Makes up values for an elided constant. They are positive and weights sum to about 1, so results stay finite."""
    check_size(shape)
    if not (shape.dtype.is_float or shape.dtype.is_complex):
        return np.zeros((), shape.dtype.numpy)
    generator = np.random.default_rng(zlib.crc32(name.encode()))
    fan_in = max(shape.size // max(shape.dims[-1], 1), 1) if shape.dims else 1
    values = generator.random(shape.dims, np.float32) + np.float32(0.5)
    return np.asarray(values / np.float32(fan_in)).astype(shape.dtype.numpy)


def check_size(shape: Shape) -> None:
    if shape.nbytes > limits.CONSTANT_BYTES:
        raise UnsupportedError(
            f"a constant of type {shape} is larger than the limit of {limits.CONSTANT_BYTES >> 30} GiB; "
            "pass it as a parameter"
        )


def constant(values: np.ndarray, shape: Shape) -> Instruction:
    """Makes a constant. A scalar that stands for a whole array becomes a broadcast, so its size costs nothing."""
    if values.shape != shape.dims:
        return build.broadcast(build.constant(values), shape.dims, ())
    check_size(shape)
    return build.constant(values)


def hlo_constant(text: str, shape: Shape) -> Instruction:
    """Returns a constant as HLO writes it. The elements of a tuple may repeat their shapes."""
    if not shape.is_tuple:
        if not shape.dtype.bits:
            raise ParseError("a constant must be an array")
        values = from_text(text, shape, splat="{" not in text)
        if values.shape == shape.dims or not shape.size or not any(values.tobytes()):
            return constant(values, shape)
        # XLA reads a value without braces as the first element, and the others as zeros.
        none, rest = (0,) * shape.rank, tuple(size - 1 for size in shape.dims)
        first, zero = build.constant(values.reshape((1,) * shape.rank)), build.constant(np.zeros_like(values))
        return build.make(ops.Pad(none, rest, none), first, zero)
    words = iter(_ELEMENT.findall(_HLO_SHAPE.sub(" ", _COMMENT.sub(" ", text))))

    def part(shape: Shape) -> Instruction:
        if shape.is_tuple:
            return build.pack([part(element) for element in shape.elements])
        own = itertools.islice(words, shape.size * (2 if shape.dtype.is_complex else 1))
        return hlo_constant("{" + " ".join(own) + "}", shape)

    result = part(shape)
    if next(words, None):
        raise ParseError(f"a constant of type {shape} has too many elements")
    return result
