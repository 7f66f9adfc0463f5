"""Products, convolutions, factorizations and Fourier transforms."""

import typing

from hlocc.errors import InvalidProgramError
from hlocc.ir import dtypes
from hlocc.ir.attributes import ConvDims, WindowDim
from hlocc.ir.ops.base import Axes, Op, Shapes, abstract, define
from hlocc.ir.ops.rules import require, require_axes, window_counts
from hlocc.ir.shape import Shape, other_axes

Precision = typing.Literal["default", "high", "highest"]  # the higher of the two operands'
Transposition = typing.Literal["NO_TRANSPOSE", "TRANSPOSE", "ADJOINT"]
SvdFactors = typing.Literal["none", "reduced", "complete"]  # complete ones are square


@abstract
class Contraction(Op):
    lhs_batch_dims: Axes = ()
    rhs_batch_dims: Axes = ()
    lhs_contracting_dims: Axes = ()
    rhs_contracting_dims: Axes = ()
    precision: Precision = "default"

    def _dims(self, lhs: Shape, rhs: Shape, rhs_dropped: Axes = ()) -> tuple[int, ...]:
        """Returns the sizes of the batch, then of the free axes of each side."""
        left = (*self.lhs_batch_dims, *self.lhs_contracting_dims)
        right = (*self.rhs_batch_dims, *self.rhs_contracting_dims)
        require_axes(left, lhs.rank, "lhs dimensions")
        require_axes(right + rhs_dropped, rhs.rank, "rhs dimensions")
        sizes_agree = [lhs.dims[a] for a in left] == [rhs.dims[a] for a in right]
        if len(self.lhs_batch_dims) != len(self.rhs_batch_dims) or not sizes_agree:
            raise InvalidProgramError(f"the batch or contracting dimensions of {lhs} and {rhs} differ")
        dims = [lhs.dims[a] for a in (*self.lhs_batch_dims, *other_axes(lhs.rank, left))]
        return (*dims, *(rhs.dims[a] for a in other_axes(rhs.rank, right, rhs_dropped)))


@define("dot", 2, core=True)
class Dot(Contraction):
    def infer(self, operands: Shapes, declared: Shape) -> Shape:
        return Shape(declared.dtype, self._dims(operands[0], operands[1]))


@define("ragged-dot", 3)
class RaggedDot(Contraction):
    lhs_ragged_dims: Axes = ()
    rhs_group_dims: Axes = ()

    def infer(self, operands: Shapes, declared: Shape) -> Shape:
        lhs, rhs, sizes = operands
        dims = self._dims(lhs, rhs, self.rhs_group_dims)
        require_axes(self.lhs_ragged_dims, lhs.rank, "lhs_ragged_dims")
        require(len(self.lhs_ragged_dims) == 1, "expected one ragged dimension")
        require(sizes.rank > 0 and sizes.dtype.is_integer, "the group sizes must be an array of integers")
        [ragged], groups = self.lhs_ragged_dims, sizes.dims[-1]
        grouped = [] if ragged in (*self.lhs_batch_dims, *self.lhs_contracting_dims) else [groups]
        require(
            [rhs.dims[a] for a in self.rhs_group_dims] == grouped,
            "rhs_group_dims does not fit the group sizes",
        )
        return Shape(declared.dtype, (groups, *dims) if ragged in self.lhs_contracting_dims else dims)


@define("convolution", 2, core=True)
class Convolution(Op):
    dim_labels: ConvDims
    window: tuple[WindowDim, ...] = ()
    feature_group_count: int = 1
    batch_group_count: int = 1
    precision: Precision = "default"

    def infer(self, operands: Shapes, declared: Shape) -> Shape:
        (image, kernel), axes, window = operands, self.dim_labels, self.window
        rank, groups, batch_groups = len(window) + 2, self.feature_group_count, self.batch_group_count
        for first, second, spatial in (axes[:3], axes[3:6], axes[6:]):
            require(
                sorted((first, second, *spatial)) == list(range(rank)), "dim_labels do not fit the window"
            )
        require(image.rank == kernel.rank == rank, "the operands' ranks do not fit the window")
        features, batch = kernel.dims[axes.kernel_output], image.dims[axes.input_batch]
        require(
            min(groups, batch_groups) == 1
            and image.dims[axes.input_feature] == groups * kernel.dims[axes.kernel_input]
            and features % (groups * batch_groups) == batch % batch_groups == 0
            and [kernel.dims[a] for a in axes.kernel_spatial] == [w.size for w in window],
            f"the kernel {kernel} does not fit the input {image}, the window and the group counts",
        )
        counts = window_counts(Shape(image.dtype, tuple(image.dims[a] for a in axes.input_spatial)), window)
        dims = {axes.output_batch: batch // batch_groups, axes.output_feature: features}
        dims.update(zip(axes.output_spatial, counts))
        return Shape(declared.dtype, tuple(dims[axis] for axis in range(rank)))


def _require_matrices(a: Shape) -> None:
    require(a.dtype.is_float or a.dtype.is_complex, f"the op is not defined for {a.dtype}")
    require(a.rank >= 2, f"{a} is not a batch of matrices")


def _require_square(a: Shape) -> None:
    _require_matrices(a)
    require(a.dims[-1] == a.dims[-2], f"{a} is not a batch of square matrices")


def _for_each_matrix(a: Shape, dtype: dtypes.DType, *dims: int) -> Shape:
    return Shape(dtype, (*a.dims[:-2], *dims))


def _real_type(a: Shape) -> dtypes.DType:
    return dtypes.real_part(a.dtype) if a.dtype.is_complex else a.dtype


@define("cholesky", 1, core=True)
class Cholesky(Op):
    lower: bool = False

    def infer(self, operands: Shapes, declared: Shape) -> Shape:
        _require_square(operands[0])
        return operands[0]


@define("triangular-solve", 2, core=True)
class TriangularSolve(Op):
    left_side: bool = False
    lower: bool = False
    unit_diagonal: bool = False
    transpose_a: Transposition = "NO_TRANSPOSE"

    def infer(self, operands: Shapes, declared: Shape) -> Shape:
        a, b = operands
        _require_square(a)
        require(
            (a.dtype, a.rank, a.dims[:-2]) == (b.dtype, b.rank, b.dims[:-2])
            and a.dims[-1] == b.dims[-2 if self.left_side else -1],
            f"the matrix {a} does not fit the right-hand side {b}",
        )
        return b


@define("lu", 1)
class Lu(Op):
    """LU with partial pivoting, as LAPACK's getrf.

    Gives both factors in one matrix, the row that each step exchanged (from zero), and the final order of the rows.
    """

    def infer(self, operands: Shapes, declared: Shape) -> Shape:
        [a] = operands
        _require_matrices(a)
        numbers = (_for_each_matrix(a, dtypes.S32, size) for size in (min(a.dims[-2:]), a.dims[-2]))
        return Shape.tuple_of([a, *numbers])


@define("qr", 1)
class Qr(Op):
    """Householder QR, as LAPACK's geqrf. Gives R with the reflectors below it, and their scales tau."""

    def infer(self, operands: Shapes, declared: Shape) -> Shape:
        [a] = operands
        _require_matrices(a)
        return Shape.tuple_of([a, _for_each_matrix(a, a.dtype, min(a.dims[-2:]))])


def _require_reflectors(a: Shape, taus: Shape) -> None:
    _require_matrices(a)
    require(
        taus.rank > 0 and taus == _for_each_matrix(a, a.dtype, taus.dims[-1]),
        "expected a vector of scales for each matrix",
    )
    require(taus.dims[-1] <= min(a.dims[-2:]), "there are more scales than columns or rows")


@define("householder-product", 2)
class HouseholderProduct(Op):
    """The first columns of the product of the reflectors that `qr` gives, as LAPACK's orgqr."""

    def infer(self, operands: Shapes, declared: Shape) -> Shape:
        a, taus = operands
        _require_reflectors(a, taus)
        require(a.dims[-1] <= a.dims[-2], "there are more columns than rows")
        return a


@define("reflect", 3)
class Reflect(Op):
    """Q C, or with Q's adjoint, where Q is the square product of the reflectors that `qr` gives, as LAPACK's ormqr."""

    adjoint: bool = False

    def infer(self, operands: Shapes, declared: Shape) -> Shape:
        a, taus, c = operands
        _require_reflectors(a, taus)
        require((c.dtype, c.dims[:-1]) == (a.dtype, a.dims[:-1]), f"the reflectors {a} do not fit {c}")
        return c


@define("eigh", 1)
class Eigh(Op):
    """The eigenvectors (as columns) and eigenvalues of a Hermitian matrix, of which one triangle is read.

    Both are NaN for a matrix that is not finite.
    """

    lower: bool = False
    ascending: bool = True  # or else in any order

    def infer(self, operands: Shapes, declared: Shape) -> Shape:
        [a] = operands
        _require_square(a)
        return Shape.tuple_of([a, _for_each_matrix(a, _real_type(a), a.dims[-1])])


@define("svd", 1)
class Svd(Op):
    """The singular values in descending order, and then perhaps U and the adjoint of V.

    All are NaN for a matrix that is not finite.
    """

    factors: SvdFactors = "reduced"

    def infer(self, operands: Shapes, declared: Shape) -> Shape:
        [a] = operands
        _require_matrices(a)
        (m, n), count = a.dims[-2:], min(a.dims[-2:])
        sizes = {"none": [], "reduced": [(m, count), (count, n)], "complete": [(m, m), (n, n)]}[self.factors]
        factors = (_for_each_matrix(a, a.dtype, *dims) for dims in sizes)
        return Shape.tuple_of([_for_each_matrix(a, _real_type(a), count), *factors])


@define("fft", 1)
class Fft(Op):
    fft_type: typing.Literal["FFT", "IFFT", "RFFT", "IRFFT"]
    fft_length: tuple[int, ...]

    def infer(self, operands: Shapes, declared: Shape) -> Shape:
        [x], kind, length = operands, self.fft_type, self.fft_length
        require(1 <= len(length) <= min(3, x.rank), "an FFT covers one to three of the operand's axes")
        whole = (*x.dims[: -len(length)], *length)
        half = (*whole[:-1], whole[-1] // 2 + 1 if whole[-1] else 0)
        # JAX asks for no points of a spectrum of one.
        fitting = (half, (*whole[:-1], whole[-1] // 2 + 1)) if kind == "IRFFT" else (whole,)
        require(x.dims in fitting, f"{x} does not fit {list(length)}")
        if kind == "RFFT":
            require(x.dtype in (dtypes.F32, dtypes.F64), "a real FFT takes f32 or f64")
            return Shape(dtypes.C64 if x.dtype is dtypes.F32 else dtypes.C128, half)
        require(x.dtype.is_complex, "the operand must be complex")
        return Shape(dtypes.real_part(x.dtype) if kind == "IRFFT" else x.dtype, whole)
