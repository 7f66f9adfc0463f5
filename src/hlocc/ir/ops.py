"""The table of ops: for each, its operand count, attributes and shape rule.

Ops have HLO's names and meanings. The few that HLO lacks are explained where they are defined.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from hlocc.ir import dtypes
from hlocc.ir import shape_rules as rules
from hlocc.ir import special_rules as special
from hlocc.ir.graph import Instruction

REQUIRED: Any = object()
ANY = -1  # one or more operands
ANY_OR_NONE = -2


class Op(NamedTuple):
    arity: int
    rule: rules.Rule
    attrs: dict[str, Any]  # each attribute's default, or REQUIRED


OPS: dict[str, Op] = {}
# The meaning of each internal op, as plain HLO on the same operands.
DECOMPOSITIONS: dict[str, Callable[[Instruction], Instruction]] = {}


def define(names: str, arity: int, rule: rules.Rule, *required: str, **defaults: Any) -> None:
    for name in names.split():
        OPS[name] = Op(arity, rule, dict.fromkeys(required, REQUIRED) | defaults)


_INTEGER = ("signed", "unsigned")
_INEXACT = ("float", "complex")
_NUMBER = (*_INTEGER, *_INEXACT)

define("negate sign", 1, rules.elementwise(*_NUMBER))
define("abs", 1, rules.elementwise(*_NUMBER, result=dtypes.real_part))
define("real imag", 1, rules.elementwise(*_INEXACT, result=dtypes.real_part))
define("not", 1, rules.elementwise("pred", *_INTEGER))
define("popcnt count-leading-zeros", 1, rules.elementwise(*_INTEGER))
define("floor ceil round-nearest-afz round-nearest-even erf", 1, rules.elementwise("float"))
define("is-finite", 1, rules.elementwise("float", result=lambda _: dtypes.PRED))
define("exponential exponential-minus-one log log-plus-one logistic", 1, rules.elementwise(*_INEXACT))
define("sqrt rsqrt cbrt sine cosine tan tanh", 1, rules.elementwise(*_INEXACT))
define("asin acos atan sinh cosh asinh acosh atanh", 1, rules.elementwise(*_INEXACT))
define("add multiply maximum minimum", 2, rules.elementwise("pred", *_NUMBER))
define("subtract divide remainder power", 2, rules.elementwise(*_NUMBER))
define("atan2", 2, rules.elementwise(*_INEXACT))
define("fma", 3, rules.elementwise("float"))
define("exp2 log2", 1, rules.elementwise(*_INEXACT))
define("and or xor", 2, rules.elementwise("pred", *_INTEGER))
define("shift-left shift-right-logical shift-right-arithmetic", 2, rules.elementwise(*_INTEGER))
define("complex", 2, rules.elementwise("float", result=lambda t: dtypes.C128 if t.bits == 64 else dtypes.C64))
define("compare", 2, rules.compare, "direction", total_order=False)
define("select", 3, rules.select)
define("clamp", 3, rules.clamp)
define("convert", 1, rules.convert)
define("reduce-precision", 1, rules.elementwise("float"), "exponent_bits", "mantissa_bits")
# CHLO's special functions.
define("erfc erf-inv lgamma digamma bessel-i1e", 1, rules.elementwise("float"))
define("next-after zeta polygamma", 2, rules.elementwise("float"))
# The same bytes as another type of the same `itemsize`: the way between a narrow type and u8.
define("reinterpret", 1, rules.convert)
ELEMENTWISE = frozenset(OPS)
# An attribute that any elementwise op may have: its result keeps no extra precision, and joins no FMA.
ROUNDED = "rounded"

define("parameter", 0, rules.declared, "number")
define("constant", 0, rules.constant, "literal")
define("iota", 0, rules.iota, "iota_dimension")
define("copy opt-barrier", 1, rules.like_operand)
define("bitcast-convert", 1, rules.bitcast_convert)
define("broadcast", 1, rules.broadcast, dimensions=())
define("reshape", 1, rules.reshape)
define("transpose", 1, rules.transpose, "dimensions")
define("reverse", 1, rules.reverse, "dimensions")
define("slice", 1, rules.slice_, "starts", "limits", "strides")
define("pad", 2, rules.pad, "low", "high", "interior")
define("concatenate", ANY, rules.concatenate, "dimension")
define("dynamic-slice", ANY, rules.dynamic_slice, "sizes")
define("dynamic-update-slice", ANY, rules.dynamic_update_slice)
define(
    "gather",
    2,
    rules.gather,
    "slice_sizes",
    offset_dims=(),
    collapsed_slice_dims=(),
    start_index_map=(),
    operand_batching_dims=(),
    start_indices_batching_dims=(),
    index_vector_dim=0,
    indices_are_sorted=False,
)
define(
    "scatter",
    ANY,
    rules.scatter,
    "to_apply",
    update_window_dims=(),
    inserted_window_dims=(),
    scatter_dims_to_operand_dims=(),
    input_batching_dims=(),
    scatter_indices_batching_dims=(),
    index_vector_dim=0,
    indices_are_sorted=False,
    unique_indices=False,
)
define("reduce", ANY, rules.reduce, "dimensions", "to_apply")
define("reduce-window", ANY, rules.reduce_window, "to_apply", window=())
define("select-and-scatter", 3, rules.select_and_scatter, "select", "scatter", window=())
# An inclusive prefix reduction of N operands, from N initial values: what a cumulative window means.
define("scan", ANY, rules.scan, "dimension", "to_apply", reverse=False)
define("sort", ANY, rules.sort, "dimension", "to_apply", is_stable=False)
define("topk", 1, rules.topk, "k", largest=True)
# `precision` is "default", "high" or "highest": the higher of the two operands'.
define(
    "dot",
    2,
    rules.dot,
    lhs_batch_dims=(),
    rhs_batch_dims=(),
    lhs_contracting_dims=(),
    rhs_contracting_dims=(),
    precision="default",
)
define(
    "convolution",
    2,
    rules.convolution,
    "dim_labels",
    window=(),
    feature_group_count=1,
    batch_group_count=1,
    precision="default",
)

define("tuple", ANY_OR_NONE, rules.tuple_)
define("get-tuple-element", 1, rules.get_tuple_element, "index")
define("call", ANY_OR_NONE, rules.call, "to_apply")
define("map", ANY, rules.map_, "to_apply")
define("while", 1, rules.while_, "condition", "body")
# A pred picks the first of two branches when true. An index out of range picks the last.
define("conditional", ANY, rules.conditional, "branches")
# `while` with one operand and one parameter for each piece of state. The body returns a tuple.
define("loop", ANY_OR_NONE, rules.loop, "condition", "body", trip_count=None, has_side_effect=False)
# `conditional` where every branch takes all the operands after the first.
define("switch", ANY, rules.switch, "branches", has_side_effect=False)
# `opt-barrier` with one operand for each array. No pass looks through it, and its users wait for all operands.
define("barrier", ANY_OR_NONE, rules.tuple_)
define("after-all", ANY_OR_NONE, special.token)
# `backend_config` is JSON where the input gives a dictionary. `to_apply` is the first called computation.
define(
    "custom-call",
    ANY_OR_NONE,
    rules.declared,
    "target",
    backend_config="",
    has_side_effect=False,
    to_apply=None,
)

define("fft", 1, special.fft, "fft_type", "fft_length")  # FFT, IFFT, RFFT or IRFFT
define("cholesky", 1, special.cholesky, lower=False)
define(
    "triangular-solve",
    2,
    special.triangular_solve,
    left_side=False,
    lower=False,
    unit_diagonal=False,
    transpose_a="NO_TRANSPOSE",  # or TRANSPOSE, ADJOINT
)
define("batch-norm-training", 3, special.batch_norm_training, "epsilon", "feature_index")
define("batch-norm-inference", 5, special.batch_norm_inference, "epsilon", "feature_index")
define("batch-norm-grad", 5, special.batch_norm_grad, "epsilon", "feature_index")
define("rng-bit-generator", 1, special.rng_bit_generator, algorithm="default")  # or three_fry, philox
define("rng", 2, special.rng, "distribution", has_side_effect=True)  # uniform or normal
# Gives a 128-bit counter, and adds `delta` to it. The counter lasts from run to run, and starts as XLA's does.
define("rng-get-and-update-state", 0, special.random_state, "delta", has_side_effect=True)
FIRST_RANDOM_STATE = 0x7012395
define(
    "ragged-dot",
    3,
    special.ragged_dot,
    lhs_batch_dims=(),
    rhs_batch_dims=(),
    lhs_contracting_dims=(),
    rhs_contracting_dims=(),
    lhs_ragged_dims=(),
    rhs_group_dims=(),
    precision="default",
)

# A collective of several operands returns a tuple. `channel_id` is None when the op has no channel.
_GROUPS: dict[str, Any] = {
    "replica_groups": (),
    "channel_id": None,
    "use_global_device_ids": False,
    "has_side_effect": True,
}
define("replica-id partition-id", 0, special.device_id)
define("all-reduce", ANY, special.all_reduce, "to_apply", **_GROUPS)
define("reduce-scatter", ANY, special.reduce_scatter, "to_apply", "dimension", **_GROUPS)
define("all-gather", ANY, special.all_gather, "dimension", **_GROUPS)
# Without dimensions, operand i goes whole to member i of the group.
# Lowering notes the group's size in `members`, and in `groups_as` the op whose reading of a channel it keeps.
define(
    "all-to-all",
    ANY,
    special.all_to_all,
    split_dimension=None,
    concat_dimension=None,
    members=None,
    groups_as=None,
    **_GROUPS,
)
define("collective-broadcast", ANY, special.collective_broadcast, **_GROUPS)
define(
    "collective-permute",
    ANY,
    special.collective_permute,
    "source_target_pairs",
    channel_id=None,
    has_side_effect=True,
)

# What a program may hold. Ops that later stages define are the compiler's own.
INPUT_OPS = frozenset(OPS)

# Of a matrix, row numbers with equal ones together, rows of updates, and perhaps which of those goes with each number.
define("sorted-scatter", ANY, special.sorted_scatter, "to_apply")
