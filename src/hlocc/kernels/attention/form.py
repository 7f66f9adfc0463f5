"""The fused attention ops.

Both work on score matrices that are never stored. A score is the product of a query and a key, and belongs to
one BATCH, one ROW and one KEY; heads are part of the batch, or of the rows if they share their keys.
"""

from typing import Any, NamedTuple

from hlocc.ir.dtypes import DType
from hlocc.kernels.attention.access import Access

# The variables of accesses. The last four bound a tile, and appear only in `Scores.skip` and `Mask.is_idle`.
BATCH, ROW, KEY, DEPTH, FIRST_ROW, LAST_ROW, FIRST_KEY, LAST_KEY = range(8)

MAX_SKIPPED_LOGIT = -1000.0
# exp(-128) is zero in f32, so the skipped tiles weigh nothing in a row whose maximum is above this.
MIN_SKIPPING_MAXIMUM = MAX_SKIPPED_LOGIT + 128


class Step(NamedTuple):
    """One scalar operation on earlier steps. Floats are f32 unless loaded or rounded.

    op is an elementwise opcode, or:
      constant     attr: its bits
      index        attr: an Access, whose position is the value
      load         attr: the operand's number and an Access
      round        the argument, rounded to this step's type
      score        the product of the query and the key
      upstream     the product of the output's gradient and the value
      exponent     exp(logit - the row's largest logit)
      row-maximum  the row's largest logit
      row-sum      the sum of the row's exponents
      row-delta    the product of the row's output and its gradient
    """

    op: str
    dtype: DType
    args: tuple[int, ...] = ()
    attr: Any = None


class Matrix(NamedTuple):
    """An array over BATCH, DEPTH and either ROW or KEY."""

    array: int  # the number of an operand, or of a result
    access: Access
    depth: int
    dtype: DType  # what it is multiplied in


class Mask(NamedTuple):
    """A select that most tiles can do without: where step `is_idle` holds, it gives its argument `kept`."""

    select: int
    kept: int
    is_idle: int


class Scores(NamedTuple):
    """How a tile of logits, the input of the softmax, is computed."""

    batch: int
    rows: int
    keys: int
    query: Matrix
    key: Matrix
    steps: tuple[Step, ...]
    logit: int
    skip: int | None  # true for a tile in which no logit is above `MAX_SKIPPED_LOGIT`
    exact: bool  # f32 products must not be rounded to TF32
    mask: Mask | None = None


class Product(NamedTuple):
    """The matrix of step `weight`, times `factor`."""

    weight: int
    factor: Matrix
    result: Matrix


class Forward(NamedTuple):
    """The results are the product, then each row's maximum and sum, as f32[splits, batch, rows].

    With several splits each takes a share of the keys, and has its own product, not normalized.

    The softmax of a row is undefined if its logits are all -inf, or if one is NaN or +inf. Its product is then NaN,
    or 0 if step `guard` is false for every key.
    """

    scores: Scores
    product: Product
    normalized: bool  # by the row's sum
    guard: int | None  # false where a select puts zero in place of the weight
    splits: int


class Gradient(NamedTuple):
    """Products that recompute the scores. The first two operands are the rows' maxima and sums.

    If `output` is set, the rows' deltas are one more result. Otherwise they may be operand `delta`.
    With several splits each takes a share of the sum, and has its own f32 products.
    """

    scores: Scores
    summed: int  # ROW or KEY
    products: tuple[Product, ...]
    upstream: tuple[Matrix, Matrix] | None  # the output's gradient, and the values
    output: Matrix | None
    delta: int | None
    splits: int
