"""Matrix products, triangular solves and Fourier transforms."""

from collections.abc import Sequence
from math import prod
from typing import Any

from hlocc.errors import UnsupportedError
from hlocc.ir import DType, Shape, array, dtypes, ops
from hlocc.ir.array import Array, make
from hlocc.pytorch.lowerings.table import Call, Number, along, cast, lowers, padded, widened, working_type

_NO_SCALING, _BY_ROOT_OF_SIZE, _BY_SIZE = range(3)  # ATen's normalizations of an FFT


def precision(dtype: DType, allows_tf32: bool) -> ops.linalg.Precision:
    return "highest" if dtype in (dtypes.F32, dtypes.C64) and not allows_tf32 else "default"


def matmul(call: Call, x: Array, y: Array, dtype: DType) -> Array:
    batch = tuple(range(x.rank - 2))
    op = ops.Dot(batch, batch, (x.rank - 1,), (len(batch),), precision(x.dtype, call.settings.tf32_products))
    return make(op, x, y, shape=Shape(dtype))


@lowers("mm bmm _int_mm")
def mm(call: Call, x: Array, y: Array, out_dtype: Any = None) -> Array:
    return matmul(call, x, y, call.out.dtype)


@lowers("addmm baddbmm")
def addmm(
    call: Call,
    addend: Array,
    x: Array,
    y: Array,
    out_dtype: Any = None,
    *,
    beta: Number = 1,
    alpha: Number = 1,
) -> Array:
    """With a `beta` of zero the addend is not read, so its NaNs do not reach the result."""
    # A plain bias joins the product's kernel, which rounds once. Other factors must not be rounded to 16 bits.
    is_plain = alpha == beta == 1
    total = matmul(call, x, y, call.out.dtype if is_plain else working_type(call.out.dtype))
    total = total if alpha == 1 else total * alpha
    addend = cast(addend, total.dtype)
    return total if beta == 0 else total + (addend if beta == 1 else addend * beta)


@lowers("_grouped_mm")
def grouped_mm(
    call: Call,
    x: Array,
    y: Array,
    ends: Array | None = None,
    bias: Array | None = None,
    out_dtype: Any = None,
) -> Array:
    """The products of a mixture of experts. An operand without an axis for the groups is cut up at `ends`."""
    if bias is not None:
        raise UnsupportedError("it has a bias")
    if ends is None:
        return matmul(call, x, y, call.out.dtype)
    sizes, exactness = ends - ends.pad([1], [-1]), precision(x.dtype, call.settings.tf32_products)

    def ragged(lhs: Array, rhs: Array) -> Array:
        cut, groups = ((0,), (0,)) if rhs.rank == 3 else ((1,), ())
        op = ops.RaggedDot(
            (), (), (1,), (rhs.rank - 2,), exactness, lhs_ragged_dims=cut, rhs_group_dims=groups
        )
        return make(op, lhs, rhs, sizes, shape=Shape(call.out.dtype))

    return ragged(y.mT, x.mT).mT if x.rank == 3 else ragged(x, y)


@lowers("linalg_solve_triangular")
def solve_triangular(
    call: Call, a: Array, b: Array, *, upper: bool, left: bool = True, unitriangular: bool = False
) -> Array:
    a, b = (widened(x).broadcast([*call.out.dims[:-2], *x.dims[-2:]]) for x in (a, b))
    return make(ops.TriangularSolve(left, not upper, unitriangular), a, b)


def _transformed(x: Array, kind: Any, axis: int, length: int) -> Array:
    """One axis of a transform, without the division by the length that the IR's inverse makes."""
    result = make(ops.Fft(kind, (length,)), x.move_axis(axis, -1)).move_axis(-1, axis)
    return result * length if kind in ("IFFT", "IRFFT") else result


def _normalized(x: Array, lengths: Sequence[int], normalization: int) -> Array:
    exponent = {_NO_SCALING: 0, _BY_ROOT_OF_SIZE: -0.5, _BY_SIZE: -1}[normalization]
    return x * prod(lengths) ** exponent if exponent else x


@lowers("_fft_c2c")
def fft_c2c(call: Call, x: Array, dims: Sequence[int], normalization: int, forward: bool) -> Array:
    for axis in dims:
        x = _transformed(x, "FFT" if forward else "IFFT", axis, x.dims[axis])
    return _normalized(x, [x.dims[axis] for axis in dims], normalization)


@lowers("_fft_r2c")
def fft_r2c(call: Call, x: Array, dims: Sequence[int], normalization: int, onesided: bool) -> Array:
    if not onesided:
        return fft_c2c(call, array.complex_(widened(x), 0), dims, normalization, True)
    length = x.dims[dims[-1]]
    half = _normalized(_transformed(widened(x), "RFFT", dims[-1], length), [length], normalization)
    return fft_c2c(call, half, dims[:-1], normalization, True)


@lowers("_fft_c2r")
def fft_c2r(call: Call, x: Array, dims: Sequence[int], normalization: int, length: int) -> Array:
    axis, needed = dims[-1], length // 2 + 1
    x = fft_c2c(call, x[along(axis, slice(needed))], dims[:-1], normalization, False)
    x = padded(x, axis, 0, needed - x.dims[axis])
    return _normalized(_transformed(x, "IRFFT", axis, length), [length], normalization)
