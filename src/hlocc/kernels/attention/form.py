"""What the fused attention ops compute.

Both work on score matrices that are never stored. A score is the product of a query and a key, and belongs to
one BATCH, one ROW and one KEY. Heads are part of the batch, or of the rows if they share their keys.

All but the matrix products is written as nodes of the scalar IR, whose floats are f32 unless loaded or rounded.
The kernels supply the values of these further ops:

    score        the product of the query and the key
    upstream     the product of the output's gradient and the value
    exponent     exp(its argument - the row's largest logit)
    row-maximum  the row's largest logit
    row-sum      the sum of the row's exponents
    row-delta    the product of the row's output and its gradient
"""

from typing import NamedTuple

from hlocc.ir import DType
from hlocc.loops.index import Index
from hlocc.loops.scalar import Node, dependents, reachable

# The variables of indices. The last four bound a tile, and appear only in `Scores.skip` and `Mask.is_idle`.
BATCH, ROW, KEY, DEPTH, FIRST_ROW, LAST_ROW, FIRST_KEY, LAST_KEY = range(8)
TILE_ENDS = {ROW: (FIRST_ROW, LAST_ROW), KEY: (FIRST_KEY, LAST_KEY)}
OTHER_AXIS = {ROW: KEY, KEY: ROW}
STATISTICS = ("row-maximum", "row-sum", "row-delta")

MAX_SKIPPED_LOGIT = -1000.0
# exp(-128) is zero in f32, so the skipped tiles weigh nothing in a row whose maximum is above this.
MIN_SKIPPING_MAXIMUM = MAX_SKIPPED_LOGIT + 128


class Matrix(NamedTuple):
    """An operand of a matrix product, over BATCH, DEPTH and either ROW or KEY."""

    element: int  # a node: a load, or a prologue over several
    depth: int
    dtype: DType  # what it is multiplied in


Pair = dict[int, Matrix]  # the operands of a product over the depth, by ROW and KEY


class Mask(NamedTuple):
    """A select that most tiles can do without: where node `is_idle` holds, it gives its argument `kept`."""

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
    nodes: tuple[Node, ...]
    logit: int
    skip: int | None  # true for a tile in which no logit is above `MAX_SKIPPED_LOGIT`
    exact: bool  # f32 products must not be rounded to TF32
    mask: Mask | None = None

    @property
    def extents(self) -> dict[int, int]:
        return {BATCH: self.batch, ROW: self.rows, KEY: self.keys}


class Product(NamedTuple):
    """The matrix of node `weight`, times `factor`. An op's products are its first results."""

    weight: int
    factor: Matrix
    position: Index  # in the result


class Forward(NamedTuple):
    """The results are the product, then each row's maximum and sum, as f32[splits, batch, rows].

    With several splits each takes a share of the keys, and has its own product, not normalized.

    The softmax of a row is undefined if its logits are all -inf, or if one is NaN or +inf. Its product is then NaN,
    or 0 if node `guard` is false for every key.
    """

    scores: Scores
    product: Product
    normalized: bool  # by the row's sum
    guard: int | None  # false where a select puts zero in place of the weight
    splits: int
    sink: int | None = None  # one more logit in each row, which has no value

    @property
    def swept(self) -> int:
        return KEY

    @property
    def products(self) -> tuple[Product, ...]:
        return (self.product,)


class Stored(NamedTuple):
    """The matrices of node `weight`, summed in runs of `repeats`, as f32[batch / repeats, rows, keys]."""

    weight: int
    repeats: int


class Gradient(NamedTuple):
    """Products that recompute the scores. The first two operands are the rows' maxima and sums.

    If `output` is set, the rows' deltas are one more result. Otherwise they may be operand `delta`.
    With several splits each takes a share of the sum, and has its own f32 products.
    An op that gives a `stored` matrix gives nothing else, and skips no tile.
    """

    scores: Scores
    swept: int  # ROW or KEY: the axis that the products sum over
    products: tuple[Product, ...]
    upstream: tuple[Matrix, Matrix] | None  # the output's gradient, and the values
    output: Matrix | None
    delta: int | None
    splits: int
    stored: Stored | None = None

    @property
    def saved(self) -> dict[str, int]:
        """The operand that holds each statistic."""
        return {op: operand for op, operand in zip(STATISTICS, (0, 1, self.delta)) if operand is not None}


Form = Forward | Gradient


def pairs_of(form: Form) -> dict[str, Pair]:
    """The operands of the `score` node, and of the `upstream` node if there is one."""
    pairs = {"score": {ROW: form.scores.query, KEY: form.scores.key}}
    if isinstance(form, Gradient) and form.upstream:
        pairs["upstream"] = dict(zip((ROW, KEY), form.upstream))
    return pairs


def matrices_along(form: Form, axis: int) -> list[Matrix]:
    """The matrices over ROW or over KEY that are multiplied, each once."""
    factors = [product.factor for product in form.products if axis == form.swept]
    return list(dict.fromkeys([*(pair[axis] for pair in pairs_of(form).values()), *factors]))


def loop_invariants(form: Form) -> list[int]:
    """The nodes of the logit and the weights that do not change along the swept axis."""
    supplied = {*pairs_of(form), *(STATISTICS if form.swept == ROW else ())}
    roots = [form.scores.logit, *(product.weight for product in form.products)]
    return _independent(form.scores.nodes, roots, {form.swept}, supplied)


def batch_invariants(form: Form) -> list[int]:
    """The nodes of the matrices that depend on the batch alone, such as the number of a layer."""
    roots = [matrix.element for axis in (ROW, KEY) for matrix in matrices_along(form, axis)]
    return _independent(form.scores.nodes, roots, {ROW, KEY, DEPTH}, set())


def _independent(nodes: tuple[Node, ...], roots: list[int], variables: set[int], ops: set[str]) -> list[int]:
    """The nodes of `roots` that need none of these variables and ops."""
    sources = (n for n, x in enumerate(nodes) if x.op in ops or (x.index and x.index.variables & variables))
    varying = dependents(nodes, sources)
    return [number for number in reachable(nodes, roots) if number not in varying]
