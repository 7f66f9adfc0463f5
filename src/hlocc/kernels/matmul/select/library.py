"""Describes a product to cuBLASLt or hipBLASLt, and asks whether the library can compute it."""

from collections.abc import Iterable

from hlocc.ir import Computation, dtypes
from hlocc.kernels.matmul.plans import LIBRARY, BlasArgument, BlasLt, BlasMatrix
from hlocc.kernels.matmul.problem import Problem, View, name_operands, operand_types
from hlocc.kernels.matmul.select import tiling
from hlocc.kernels.matmul.select.linear_forms import linear_form
from hlocc.kernels.matmul.select.lowering import Choice, Product
from hlocc.kernels.precision import uses_tf32
from hlocc.passes.context import Context
from hlocc.targets import Target

_MAX_SIZE = 2**31 - 1
_MAX_WORKSPACE_BYTES = 12 << 20
_MIN_K_PER_SPLIT = 128
_MIN_OUTPUTS_PER_UNIT = 2 * 128 * 256  # two large tiles
_MAX_SHORT_PRODUCT = 1 << 36  # multiplications, which take about 0.2 ms


class BlasSelector:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._answers: dict[BlasLt, bool] = {}

    def choice(self, bare: Product, products: Iterable[Product]) -> Choice | None:
        """A call for the first that the library takes of `products`, which are `bare` with ever shorter epilogues."""
        p, target = bare.problem, self._context.target
        if (
            not (p.lhs.dtype is p.rhs.dtype is p.operand_type)
            or p.quantized
            or p.lhs.narrowed
            or p.rhs.narrowed
        ):
            return None
        split_k = tiling.library_split_k(p, target)
        for product in [bare] if split_k > 1 else products:
            plan = _plan(product.problem, product.epilogue.function, split_k, target)
            if plan and self._is_supported(plan):
                return Choice((product,), plan)
        return None

    def _is_supported(self, plan: BlasLt) -> bool:
        if plan not in self._answers:
            answer = self._context.device.ask(LIBRARY, plan.config())
            self._answers[plan] = answer is None or answer["supported"]
        return self._answers[plan]


def _plan(problem: Problem, epilogue: Computation | None, split_k: int, target: Target) -> BlasLt | None:
    """The call, if the interface can express it. It computes the transposed product, as it is column-major."""
    if problem.index_types or problem.segment_length:
        return None
    p = problem.split(split_k) if split_k > 1 else problem
    dtype, form = p.operand_type, linear_form(epilogue)
    if form is None or len(p.batch) > 1 or max(p.m, p.n, p.k, p.batches) > _MAX_SIZE:
        return None
    if dtype not in (dtypes.BF16, dtypes.F16, dtypes.F32, dtypes.F64) or p.result.dtype not in (
        dtype,
        p.sum_type,
    ):
        return None
    reads = len(operand_types([p]))
    numbers = name_operands([p], range(reads))
    a, b = _matrix(numbers.rhs[0], p.rhs, p.k, p.n), _matrix(numbers.lhs, p.lhs, p.m, p.k)
    d, (alpha, *weights) = _matrix(reads, p.result, p.m, p.n), form.weights
    if a is None or b is None or d is None or d.transposed:
        return None
    bias, c, beta = None, None, 0.0
    for number, view, weight in zip(numbers.extras, p.extras, weights):
        matrix = _matrix(number, view, p.m, p.n)
        is_bias = weight == 1 and view.column == 1 and not any((view.row, view.offset, *view.batch))
        if view.dtype is not p.result.dtype:
            return None
        if is_bias and not bias:
            bias = BlasArgument(number)
        elif matrix and not matrix.transposed and not c:
            c, beta = matrix, weight
        else:
            return None
    return BlasLt(
        split_k=split_k,
        m=p.n,
        n=p.m,
        k=p.k,
        batches=p.batches,
        a=a,
        b=b,
        c=c,
        d=d,
        bias=bias,
        alpha=alpha,
        beta=beta,
        activation=form.activation,
        tf32=uses_tf32(target, dtype, p.exact),
        workspace_bytes=_workspace_bytes(p, target),
    )


def _workspace_bytes(p: Problem, target: Target) -> int:
    """Room for the library's own split-K.

    On Hopper, cuBLASLt also deals out many tiles by a counter there. Clearing it takes 4 us, so a short product is
    faster without a workspace.
    """
    has_many_tiles = p.result_size >= _MIN_OUTPUTS_PER_UNIT * target.compute_units
    is_short = p.operand_type.bits == 16 and p.result_size * p.k <= _MAX_SHORT_PRODUCT
    if target.capability == 90 and has_many_tiles and is_short:
        return 0
    partial_sums = max(8, p.k // _MIN_K_PER_SPLIT) * p.result_size
    return min(_MAX_WORKSPACE_BYTES, partial_sums * p.sum_type.itemsize + 4096)


def _matrix(argument: int, view: View, rows: int, columns: int) -> BlasMatrix | None:
    transposed = view.column != 1
    unit, pitch, length = (view.row, view.column, rows) if transposed else (view.column, view.row, columns)
    if unit != 1 or not length <= pitch <= _MAX_SIZE:
        return None
    offset_bytes = view.offset * view.dtype.itemsize
    return BlasMatrix(argument, view.dtype.name, transposed, pitch, sum(view.batch), offset_bytes)
